"""A moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from asr_core.layers.freezing import permanently_frozen


class MovingAverage:
    """The mean of the weights after each update, of which one `n` updates old counts `decay` ** n.

    The weights from before the first update have no part in it, so it needs no warm-up.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        frozen, named = permanently_frozen(model), dict(model.named_parameters())
        self.moving = {name: x.detach().clone() for name, x in named.items() if x not in frozen}
        self.tensors = {name: self.moving.get(name, x.detach()) for name, x in named.items()}
        self._params, self._decay = [named[name] for name in self.moving], decay
        self.updates = 0

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        share = (1 - self._decay) / (1 - self._decay**self.updates)
        torch._foreach_lerp_(list(self.moving.values()), list(self._params), share)

    @contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        """Nothing is copied, so this takes no memory and cannot fail half-way."""
        raw = [param.data for param in self._params]
        try:
            for param, averaged in zip(self._params, self.moving.values(), strict=True):
                param.data = averaged
            yield
        finally:
            for param, data in zip(self._params, raw, strict=True):
                param.data = data
