"""The part of Madam's step that goes element by element, in place."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asr_core.kernels.spans import takes_kernels


class Moments(NamedTuple):
    """Contiguous, and of one shape."""

    gradient: Tensor  # becomes its noise: what it was from the old mean, over the denominator
    mean: Tensor
    variance: Tensor
    denominator: Tensor  # is only written


def advance_(x: Moments, correction: float | Tensor, betas: Sequence[float], eps: float) -> None:
    """A `correction` that is a tensor marks a step of the accelerated path."""
    if isinstance(correction, Tensor) and takes_kernels(x.mean):
        from asr_core.kernels.gpu import moments as kernels

        kernels.advance_(x, correction, betas, eps)
    else:
        plain_advance_(x, correction, betas, eps)


def plain_advance_(
    x: Moments, correction: float | Tensor, betas: Sequence[float], eps: float
) -> None:
    x.variance.mul_(betas[1]).addcmul_(x.gradient, x.gradient, value=1 - betas[1])
    torch.sqrt(x.variance, out=x.denominator).mul_(correction).add_(eps)
    x.mean.add_(x.gradient.sub_(x.mean), alpha=1 - betas[0])
    x.gradient.div_(x.denominator)
