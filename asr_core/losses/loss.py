"""What a recipe's objective returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from asr_core.data.load.batch import Batch
from asr_core.layers import Encoding


@dataclass(frozen=True)
class Metric:
    """A sum and its count, which are added up over micro-batches and ranks, and then divided.

    A `total` with dimensions is not logged, and only returned by `Trainer.step`; unless
    `summary`, a function at a module's top level, makes one number of the quotient.
    """

    total: Tensor | float
    count: Tensor | float = 1
    higher_is_better: bool = False
    summary: Callable[[Tensor], Tensor | float] | None = field(default=None, kw_only=True)


@dataclass
class Loss:
    """Sums over a micro-batch. The trainer divides once, by the `frames` of the whole update.

    A loss that is not over frames gives whatever it is over, such as the number of utterances.
    """

    total: Tensor
    frames: int
    parts: dict[str, Tensor] = field(default_factory=dict)  # logged as `<name>_loss`
    metrics: dict[str, Metric] = field(default_factory=dict)
    encoding: Encoding | None = field(default=None, kw_only=True)  # for a loss between two views

    def mean_with(self, other: "Loss") -> "Loss":
        """Of two views of the same utterances."""
        parts = {name: (x + other.parts[name]) / 2 for name, x in self.parts.items()}
        metrics = {name: _mean(x, other.metrics[name]) for name, x in self.metrics.items()}
        return Loss((self.total + other.total) / 2, self.frames, parts, metrics)


def _mean(first: Metric, second: Metric) -> Metric:
    total, count = first.total + second.total, first.count + second.count
    return replace(first, total=total / 2, count=count / 2)


Objective = Callable[[Any, Batch], Loss]  # It takes the model and a micro-batch.
