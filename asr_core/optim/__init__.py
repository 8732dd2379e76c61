"""Optimizers and learning-rate schedules."""

from asr_core.optim.madam import Madam
from asr_core.optim.muon import Muon

__all__ = ["Madam", "Muon"]
