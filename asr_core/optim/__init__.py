"""Optimizers and learning-rate schedules."""

from asr_core.optim.madam import Madam
from asr_core.optim.muon import Muon
from asr_core.optim.scaled_adam import ScaledAdam

__all__ = ["Madam", "Muon", "ScaledAdam"]
