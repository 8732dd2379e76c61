"""The types that a recipe's objective returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from asr_core.data.load.batch import Batch
from asr_core.layers import Encoding


@dataclass(frozen=True)
class Metric:
    """A sum and its count, which are added up over micro-batches and ranks, and then divided.

    Args:
        total: The sum. One with dimensions is not logged, and only returned by `Trainer.step`,
            unless there is a `summary`.
        count: The number of things that `total` is a sum over.
        higher_is_better: The direction in which `train.best_by` ranks checkpoints by this metric.
        summary: A function that makes one number of the quotient. It must be at a module's top
            level, since it is pickled for other ranks.
    """

    total: Tensor | float
    count: Tensor | float = 1
    higher_is_better: bool = False
    summary: Callable[[Tensor], Tensor | float] | None = field(default=None, kw_only=True)


@dataclass
class Loss:
    """Sums over a micro-batch. The trainer divides once, by the `frames` of the whole update.

    Args:
        total: The scalar to minimise, summed over the utterances.
        frames: The number of encoder frames. A loss that is not over frames gives whatever it is
            over, such as the number of utterances.
        parts: Terms that are divided like `total`, and logged as `<name>_loss`.
        metrics: Other figures to log, each with a count of its own.
        encoding: The model's output, which a loss between two views needs.
    """

    total: Tensor
    frames: int
    parts: dict[str, Tensor] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    encoding: Encoding | None = field(default=None, kw_only=True)

    def mean_with(self, other: "Loss") -> "Loss":
        """Return the mean of this loss and `other`, that of another view of the same utterances."""
        parts = {name: (x + other.parts[name]) / 2 for name, x in self.parts.items()}
        metrics = {name: _mean(x, other.metrics[name]) for name, x in self.metrics.items()}
        return Loss((self.total + other.total) / 2, self.frames, parts, metrics)


def _mean(first: Metric, second: Metric) -> Metric:
    total = first.total + second.total
    count = first.count + second.count
    return replace(first, total=total / 2, count=count / 2)


Objective = Callable[[Any, Batch], Loss]  # It takes the model and a micro-batch.
