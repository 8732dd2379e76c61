"""Sums of losses and metrics over micro-batches and ranks, which are divided once at the end."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from asr_core.errors import Refused
from asr_core.losses.loss import Loss, Metric


@dataclass
class Sums:
    """Summed losses and metrics, on the host so that ranks can exchange them."""

    losses: dict[str, float] = field(default_factory=dict)  # "loss", and "<part>_loss"
    frames: int = 0
    metrics: dict[str, Metric] = field(default_factory=dict)

    @classmethod
    def combine(cls, parts: Iterable["Sums"]) -> "Sums":
        """Add up `parts`, such as the sums of all ranks."""
        sums = cls()
        for part in parts:
            sums.frames += part.frames
            for name, loss in part.losses.items():
                sums.losses[name] = sums.losses.get(name, 0.0) + loss
            _add_metrics(sums.metrics, part.metrics)
        return sums

    @property
    def is_finite(self) -> bool:
        """True unless the total loss is infinite or NaN."""
        return math.isfinite(self.losses.get("loss", 0.0))

    def as_metrics(self) -> dict[str, Metric]:
        """Return the metrics, and each loss as a metric whose count is the number of frames."""
        losses = {name: Metric(loss, self.frames) for name, loss in self.losses.items()}
        return merge_metrics(losses, self.metrics)


class Tally:
    """Running sums that stay on the device, since reading them makes the host wait for it."""

    def __init__(self) -> None:
        self._losses: dict[str, Tensor] = {}
        self._metrics: dict[str, Metric] = {}
        self._frames = 0

    def add(self, loss: Loss) -> None:
        """Add one micro-batch's `loss`, detached and in float64."""
        named = {"loss": loss.total} | {f"{name}_loss": x for name, x in loss.parts.items()}
        for name, value in named.items():
            self._losses[name] = value.detach().double() + self._losses.get(name, 0.0)
        _add_metrics(self._metrics, loss.metrics)
        self._frames += int(loss.frames)

    def read(self) -> Sums:
        """Copy the sums to the host."""
        pairs = [x for metric in self._metrics.values() for x in (metric.total, metric.count)]
        values = iter(_to_host([*self._losses.values(), *pairs]))
        losses = {name: next(values) for name in self._losses}
        metrics = {
            name: replace(metric, total=next(values), count=next(values))
            for name, metric in self._metrics.items()
        }
        return Sums(losses, self._frames, metrics)


def merge_metrics(first: Mapping[str, Metric], second: Mapping[str, Metric]) -> dict[str, Metric]:
    """Return the metrics of `first` and of the recipe's `second`. A name in both is refused."""
    for name in first.keys() & second.keys():
        raise Refused(f"There is a metric named {name} already. Give the recipe's another name.")
    return {**first, **{name: _require_metric(name, metric) for name, metric in second.items()}}


def compute_means(metrics: Mapping[str, Metric]) -> dict[str, Any]:
    """Divide each of `metrics` by its count, and leave out those whose count is zero.

    A mean is a number, or a tensor where the total has dimensions and no summary.
    """

    results = {}
    for name, metric in metrics.items():
        if not metric.count:
            continue
        mean = metric.total / metric.count
        if metric.summary:
            mean = metric.summary(torch.as_tensor(mean))
        results[name] = mean if isinstance(mean, Tensor) and mean.dim() else float(mean)
    return results


def _add_metrics(sums: dict[str, Metric], more: Mapping[str, Metric]) -> None:
    def plus(old: Tensor | float, new: Tensor | float) -> Tensor | float:
        return old + (new.detach().double() if isinstance(new, Tensor) else float(new))

    for name, metric in more.items():
        old = sums.get(name, Metric(0.0, 0.0))
        new = _require_metric(name, metric)
        sums[name] = replace(
            new, total=plus(old.total, new.total), count=plus(old.count, new.count)
        )


def _require_metric(name: str, metric: object) -> Metric:
    if not isinstance(metric, Metric) or getattr(metric.count, "shape", ()) != ():
        raise Refused(f"The metric {name} must be Metric(total, count): a sum, and one number.")
    return metric


def _to_host(values: list[Tensor | float]) -> list[Any]:
    """Copy `values` to the host with one wait for the device. Scalar tensors become numbers."""
    on_device = [x for x in values if isinstance(x, Tensor) and not x.is_cpu]
    pieces: Iterator[Tensor] = iter(())
    if on_device:
        flat = torch.cat([x.flatten() for x in on_device]).cpu()
        pieces = iter(flat.split([x.numel() for x in on_device]))

    def fetch(value: Tensor | float) -> Any:
        if not isinstance(value, Tensor):
            return value
        on_host = value if value.is_cpu else next(pieces).view(value.shape).clone()
        return on_host if on_host.dim() else on_host.tolist()

    return [fetch(value) for value in values]
