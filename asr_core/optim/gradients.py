"""All gradients in one buffer, allocated once and reduced in place."""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor

from asr_core.errors import Refused

_ALIGNMENT = 64  # elements
_ROW_LENGTH = 4096


class Gradients:
    """A flat buffer, of which each parameter's `grad` is a view."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.params = list(parameters)
        if not self.params:
            raise Refused("All the model's parameters are frozen, so there is nothing to train.")
        if len({param.dtype for param in self.params}) != 1:
            raise Refused("The model's parameters must share one dtype. Use the key `precision`.")
        for param in self.params:
            if param.stride() != dense_strides(param):  # A slice's gaps would be stepped too.
                param.data = param.data.clone()
        sizes = [_round_up(param.numel(), _ALIGNMENT) for param in self.params]
        self.flat = self.params[0].new_zeros(_round_up(sum(sizes), _ROW_LENGTH))
        starts = accumulate(sizes[:-1], initial=0)
        # Through `data`, each view has a version counter of its own, which autograd advances when
        # it adds a gradient. Unlike a hook for each parameter, that runs no Python in a pass.
        # Fused optimizers walk a weight and its gradient in the order of memory, hence the strides.
        self._views = [
            self.flat.as_strided(param.shape, param.stride(), start).data
            for param, start in zip(self.params, starts, strict=True)
        ]
        self.zero()

    @property
    def touched(self) -> int:
        """A bit mask, in which bit i is set if parameter i has had a gradient since `zero`."""
        pairs = zip(self._views, self._versions, strict=True)
        return sum(1 << n for n, (view, version) in enumerate(pairs) if view._version != version)

    def zero(self) -> None:
        """Zero the buffer, and give each parameter its view again."""
        self.flat.zero_()
        self._versions = [view._version for view in self._views]
        for param, view in zip(self.params, self._views, strict=True):
            if param.grad is not view:
                param.grad = view

    def norm(self) -> Tensor:
        """Return the L2 norm of all gradients, as a float64 scalar on their device."""
        # It goes by rows, since one running float32 sum over 1e8 elements loses digits.
        rows = torch.linalg.vector_norm(self.flat.view(-1, _ROW_LENGTH), dim=1)
        norm: Tensor = torch.linalg.vector_norm(rows, dtype=torch.float64)
        return norm

    def keep_only(self, touched: int) -> None:
        """Set `grad` to None, until `zero`, for the parameters outside the bit mask `touched`.

        The optimizer then neither moves nor decays them.
        """
        for number, param in enumerate(self.params):
            if not touched >> number & 1:
                param.grad = None


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides that keep the order of `tensor` in memory, without gaps or overlaps."""
    return torch.empty_like(tensor, device="meta").stride()


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
