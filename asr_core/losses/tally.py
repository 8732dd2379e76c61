"""Adding losses and metrics up over micro-batches and ranks, to divide once at the end."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from asr_core.errors import Refused
from asr_core.losses.loss import Loss, Metric


@dataclass
class Sums:
    """On the host, so that ranks can exchange them."""

    losses: dict[str, float] = field(default_factory=dict)  # "loss", and "<part>_loss"
    frames: int = 0
    metrics: dict[str, Metric] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Iterable["Sums"]) -> "Sums":
        whole = cls()
        for part in parts:
            whole.frames += part.frames
            for name, loss in part.losses.items():
                whole.losses[name] = whole.losses.get(name, 0.0) + loss
            _add_metrics(whole.metrics, part.metrics)
        return whole

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.losses.get("loss", 0.0))

    def as_metrics(self) -> dict[str, Metric]:
        losses = {name: Metric(loss, self.frames) for name, loss in self.losses.items()}
        return merged(losses, self.metrics)


class Tally:
    """Sums that stay on the device, since reading them makes the host wait for it."""

    def __init__(self) -> None:
        self._losses: dict[str, Tensor] = {}
        self._metrics: dict[str, Metric] = {}
        self._frames = 0

    def add(self, loss: Loss) -> None:
        named = {"loss": loss.total} | {f"{name}_loss": x for name, x in loss.parts.items()}
        for name, value in named.items():
            self._losses[name] = value.detach().double() + self._losses.get(name, 0.0)
        _add_metrics(self._metrics, loss.metrics)
        self._frames += int(loss.frames)

    def read(self) -> Sums:
        pairs = [x for metric in self._metrics.values() for x in (metric.total, metric.count)]
        values = iter(_on_the_host([*self._losses.values(), *pairs]))
        losses = {name: next(values) for name in self._losses}
        metrics = {
            name: replace(metric, total=next(values), count=next(values))
            for name, metric in self._metrics.items()
        }
        return Sums(losses, self._frames, metrics)


def merged(first: Mapping[str, Metric], second: Mapping[str, Metric]) -> dict[str, Metric]:
    for name in first.keys() & second.keys():
        raise Refused(f"There is a metric named {name} already. Give the recipe's another name.")
    return {**first, **{name: _checked(name, metric) for name, metric in second.items()}}


def means(metrics: Mapping[str, Metric]) -> dict[str, Any]:
    """Numbers, or tensors where the total has dimensions. One that counts nothing is left out."""

    def mean(metric: Metric) -> Any:
        x = metric.total / metric.count
        x = metric.summary(torch.as_tensor(x)) if metric.summary else x
        return x if isinstance(x, Tensor) and x.dim() else float(x)

    return {name: mean(metric) for name, metric in metrics.items() if metric.count}


def _add_metrics(sums: dict[str, Metric], more: Mapping[str, Metric]) -> None:
    def plus(old: Tensor | float, new: Tensor | float) -> Tensor | float:
        return old + (new.detach().double() if isinstance(new, Tensor) else float(new))

    for name, metric in more.items():
        old, new = sums.get(name, Metric(0.0, 0.0)), _checked(name, metric)
        sums[name] = replace(
            new, total=plus(old.total, new.total), count=plus(old.count, new.count)
        )


def _checked(name: str, metric: object) -> Metric:
    if not isinstance(metric, Metric) or getattr(metric.count, "shape", ()) != ():
        raise Refused(f"The metric {name} must be Metric(total, count): a sum, and one number.")
    return metric


def _on_the_host(values: list[Tensor | float]) -> list[Any]:
    """With one wait for the device, however many are there."""
    there = [x for x in values if isinstance(x, Tensor) and not x.is_cpu]
    flat = torch.cat([x.flatten() for x in there]).cpu() if there else None
    pieces = iter(flat.split([x.numel() for x in there]) if flat is not None else ())

    def fetched(value: Tensor | float) -> Any:
        if not isinstance(value, Tensor):
            return value
        here = value if value.is_cpu else next(pieces).view(value.shape).clone()
        return here if here.dim() else here.tolist()

    return list(map(fetched, values))
