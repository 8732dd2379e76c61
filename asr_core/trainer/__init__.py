"""Training and decoding runs."""

from asr_core.config import RunConfig
from asr_core.evaluation.decode import decode_sets
from asr_core.evaluation.runner import Prediction
from asr_core.evaluation.validation import Validation
from asr_core.trainer.start import start_training
from asr_core.trainer.trainer import Trainer

__all__ = ["Prediction", "RunConfig", "Trainer", "Validation", "decode_sets", "start_training"]
