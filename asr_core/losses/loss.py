"""What a recipe's objective returns."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Loss:
    """Sums over a micro-batch. The trainer divides once, by the frames of the whole update."""

    total: Tensor
    frames: int
    parts: dict[str, Tensor] = field(default_factory=dict)  # logged as `<name>_loss`
