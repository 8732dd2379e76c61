"""Training and decoding runs."""

from asr_core.config import RunConfig
from asr_core.evaluation.decode import decode_sets
from asr_core.trainer.start import start_training
from asr_core.trainer.trainer import Trainer

__all__ = ["RunConfig", "Trainer", "decode_sets", "start_training"]
