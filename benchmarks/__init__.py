"""The benchmarks behind the figures in `docs/design/results.md`."""
