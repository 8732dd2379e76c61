"""Adding losses up over micro-batches and ranks, to divide once at the end."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from asr_core.losses.loss import Loss


@dataclass
class Sums:
    """On the host, so that ranks can exchange them."""

    losses: dict[str, float] = field(default_factory=dict)  # "loss", and "<part>_loss"
    frames: int = 0

    @classmethod
    def of(cls, parts: Iterable["Sums"]) -> "Sums":
        whole = cls()
        for part in parts:
            whole.frames += part.frames
            for name, loss in part.losses.items():
                whole.losses[name] = whole.losses.get(name, 0.0) + loss
        return whole

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.losses.get("loss", 0.0))


class Tally:
    """Sums that stay on the device, since reading them makes the host wait for it."""

    def __init__(self) -> None:
        self._losses: dict[str, Tensor] = {}
        self._frames = 0

    def add(self, loss: Loss) -> None:
        named = {"loss": loss.total} | {f"{name}_loss": x for name, x in loss.parts.items()}
        for name, value in named.items():
            self._losses[name] = value.detach().double() + self._losses.get(name, 0.0)
        self._frames += loss.frames

    def read(self) -> Sums:
        values = torch.stack(list(self._losses.values())).tolist() if self._losses else []
        return Sums(dict(zip(self._losses, values, strict=True)), self._frames)
