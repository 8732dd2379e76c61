"""Madam's moments in one pass over memory, in place of eight."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit(do_not_specialize_on_alignment=["correction"])
def _advance(
    x: tl.tuple, correction: tl.tensor, size: tl.tensor, RATES: tl.constexpr, B: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B)
    gradient, mean = tl.load(x.gradient + at, at < size), tl.load(x.mean + at, at < size)
    variance = tl.load(x.variance + at, at < size) * RATES[1] + gradient * gradient * (1 - RATES[1])
    denominator = tl.sqrt(variance) * tl.load(correction).to(variance.dtype) + RATES[2]
    tl.store(x.gradient + at, (gradient - mean) / denominator, at < size)
    tl.store(x.mean + at, mean + (gradient - mean) * (1 - RATES[0]), at < size)
    tl.store(x.variance + at, variance, at < size)
    tl.store(x.denominator + at, denominator, at < size)


def advance_(x: Sequence[Tensor], correction: Tensor, betas: Sequence[float], eps: float) -> None:
    if size := x[0].numel():
        _advance[(triton.cdiv(size, _BLOCK),)](x, correction, size, (*betas, eps), _BLOCK)
