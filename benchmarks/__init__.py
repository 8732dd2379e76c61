"""The benchmarks behind the figures in `docs/`. `README.md` lists their commands."""
