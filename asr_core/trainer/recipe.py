"""What a recipe hands to the trainer. `start_training` describes each part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from asr_core.checkpoint.custom_state import Stateful
from asr_core.data.prepare.preparation import TrainingData
from asr_core.evaluation.validation import Validation
from asr_core.features.extractor import FeatureExtractor
from asr_core.losses.loss import Loss
from asr_core.models.base import SpeechModel
from asr_core.optim.optimization import BuildOptimizer
from asr_core.optim.schedules import Factor
from asr_core.tokenizer import Tokenizer


@dataclass(frozen=True)
class Recipe:
    build_model: Callable[[int], SpeechModel]
    build_loss: Callable[[TrainingData], Callable[..., Loss]]
    build_tokenizer: Callable[[], Tokenizer | None]
    build_optimizer: BuildOptimizer | None
    schedule: Factor | None
    build_state: Callable[[Any], Mapping[str, Stateful]] | None
    build_validation: Callable[[TrainingData], Validation] | None
    build_features: Callable[[], FeatureExtractor]
