"""Checkpoints as they lie on a disk: ours, and those of fairseq."""
