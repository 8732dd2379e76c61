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
    index = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B)
    gradient = tl.load(x.gradient + index, index < size)
    mean = tl.load(x.mean + index, index < size)
    variance = tl.load(x.variance + index, index < size) * RATES[1] + gradient * gradient * (
        1 - RATES[1]
    )
    denominator = tl.sqrt(variance) * tl.load(correction).to(variance.dtype) + RATES[2]
    tl.store(x.gradient + index, (gradient - mean) / denominator, index < size)
    tl.store(x.mean + index, mean + (gradient - mean) * (1 - RATES[0]), index < size)
    tl.store(x.variance + index, variance, index < size)
    tl.store(x.denominator + index, denominator, index < size)


def advance_(x: Sequence[Tensor], correction: Tensor, betas: Sequence[float], eps: float) -> None:
    """Launch the kernel of `asr_core.kernels.moments.advance_`, which has the same arguments."""
    size = x[0].numel()
    if size:
        _advance[(triton.cdiv(size, _BLOCK),)](x, correction, size, (*betas, eps), _BLOCK)
