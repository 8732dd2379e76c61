"""An exponential moving average (EMA) of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from asr_core.layers.freezing import permanently_frozen


class MovingAverage:
    """The bias-corrected mean of the weights, in which those `n` updates old count `decay ** n`.

    The weights from before the first update have no part in it, so it needs no warm-up.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        frozen = permanently_frozen(model)
        named = dict(model.named_parameters())
        # `averages` has the averages alone, and `tensors` has the frozen weights too.
        self.averages = {name: x.detach().clone() for name, x in named.items() if x not in frozen}
        self.tensors = {name: self.averages.get(name, x.detach()) for name, x in named.items()}
        self._params = [named[name] for name in self.averages]
        self._decay = decay
        self.updates = 0

    @torch.no_grad()
    def update(self) -> None:
        """Add the model's present weights to the average."""
        self.updates += 1
        weight = (1 - self._decay) / (1 - self._decay**self.updates)
        torch._foreach_lerp_(list(self.averages.values()), list(self._params), weight)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Swap the average into the model during the block.

        Nothing is copied, so this takes no memory and cannot fail half-way.
        """
        raw = [param.data for param in self._params]
        try:
            for param, averaged in zip(self._params, self.averages.values(), strict=True):
                param.data = averaged
            yield
        finally:
            for param, data in zip(self._params, raw, strict=True):
                param.data = data
