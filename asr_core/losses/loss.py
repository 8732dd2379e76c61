"""What a recipe's objective returns."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from asr_core.data.batch import Batch
from asr_core.layers import SpeechModel


@dataclass
class Loss:
    """Sums over a micro-batch. The trainer divides once, by the frames of the whole update."""

    total: Tensor
    frames: int
    parts: dict[str, Tensor] = field(default_factory=dict)  # logged as `<name>_loss`


Objective = Callable[[SpeechModel, Batch], Loss]
