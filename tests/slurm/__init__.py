"""A check of `recipes/slurm.sh` under a real SLURM: `python -m tests.slurm`."""
