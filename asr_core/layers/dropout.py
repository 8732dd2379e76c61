"""Dropout with a cheaper mask on the CPU, and on packed rows one that no split changes."""

from typing import Any

import torch
from torch import Tensor, nn

from asr_core.layers import packing

_LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """`nn.Dropout`; on a CPU the rate is rounded to a multiple of 2**-16.

    torch's CPU kernel draws a random number for each element. Here one 64-bit draw serves four.
    """

    def forward(self, x: Tensor) -> Tensor:
        if packed := packing.current():
            return packed_dropout(self, x, packed)
        dropped = round(self.p * _LEVELS)
        if not (self.training and x.device.type == "cpu" and 0 < dropped < _LEVELS):
            return super().forward(x)
        bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None)
        levels = bits.view(torch.int16)[: x.numel()].view(x.shape)
        # Arithmetic, as comparisons and boolean masks are not vectorised: 0 if dropped, else 1.
        last_dropped = dropped - _LEVELS // 2 - 1
        keep = levels.clamp_(last_dropped, last_dropped + 1).sub_(last_dropped)
        return _Masking.apply(x, keep.to(torch.uint8), _LEVELS / (_LEVELS - dropped))


def packed_dropout(dropout: nn.Dropout, x: Tensor, packed: packing.Packing) -> Tensor:
    return packed.region(_hashed, dropout, x, packed) if dropout.training and dropout.p else x


def _hashed(dropout: nn.Dropout, x: Tensor, packed: packing.Packing) -> Tensor:
    factors = packed.mask(dropout.p).factors(packed.rows_of(x, "dropout")[0].numel())
    return (x * factors.view(x.shape)).to(x.dtype)


class _Masking(torch.autograd.Function):
    """`x * keep * scale`, holding on to a byte for each element where autograd would hold four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return _masked(x, keep, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _masked(gradient, ctx.saved_tensors[0], ctx.scale), None, None


def _masked(x: Tensor, keep: Tensor, scale: float) -> Tensor:
    result = keep.to(x.dtype)
    return torch.addcmul(x.new_zeros(()), x, result, value=scale, out=result)
