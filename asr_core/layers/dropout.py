"""Dropout with a cheaper mask on the CPU, and on packed rows one that no split changes."""

from typing import Any

import torch
from torch import Tensor, nn

from asr_core.layers import packing

_LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """A drop-in `nn.Dropout` that is faster on a CPU, and works on the accelerated path.

    torch's CPU kernel draws a random number for each element. Here one 64-bit draw serves four, so
    on a CPU the rate is rounded to a multiple of 2**-16.

    Args:
        p: The probability that an element is dropped.
        inplace: As for `nn.Dropout`. It counts only where torch's own kernel is used.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Drop elements of `x` while training, and scale the others to keep the mean."""
        if packed := packing.current():
            return packed_dropout(self, x, packed)
        dropped = round(self.p * _LEVELS)
        if not (self.training and x.device.type == "cpu" and 0 < dropped < _LEVELS):
            return super().forward(x)
        bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None)
        levels = bits.view(torch.int16)[: x.numel()].view(x.shape)
        # Comparisons are not vectorised, so arithmetic gives 0 for a dropped element, and else 1.
        last_dropped = dropped - _LEVELS // 2 - 1
        keep = levels.clamp_(last_dropped, last_dropped + 1).sub_(last_dropped)
        return _Masking.apply(x, keep.to(torch.uint8), _LEVELS / (_LEVELS - dropped))


def packed_dropout(dropout: nn.Dropout, x: Tensor, packed: packing.Packing) -> Tensor:
    """Apply `dropout` to the rows of `x`, with the next hashed mask of `packed`."""
    if not (dropout.training and dropout.p):
        return x
    return packed.region(_apply_hashed_mask, dropout, x, packed)


def _apply_hashed_mask(dropout: nn.Dropout, x: Tensor, packed: packing.Packing) -> Tensor:
    factors = packed.mask(dropout.p).factors(packed.as_rows(x, "dropout")[0].numel())
    return (x * factors.view(x.shape)).to(x.dtype)


class _Masking(torch.autograd.Function):
    """The product `x * keep * scale`, which saves a byte an element where autograd saves four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return _apply_mask(x, keep, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _apply_mask(gradient, ctx.saved_tensors[0], ctx.scale), None, None


def _apply_mask(x: Tensor, keep: Tensor, scale: float) -> Tensor:
    result = keep.to(x.dtype)
    return torch.addcmul(x.new_zeros(()), x, result, value=scale, out=result)
