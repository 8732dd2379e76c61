"""Optimizers and learning-rate schedules."""

from asr_core.optim.madam import Madam

__all__ = ["Madam"]
