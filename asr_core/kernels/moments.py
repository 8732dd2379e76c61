"""The part of Madam's step that goes element by element, in place."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asr_core.kernels.spans import takes_kernels


class Moments(NamedTuple):
    """The tensors that a step updates. They are contiguous, and of one shape."""

    gradient: Tensor  # It becomes its own noise: (gradient - old mean) / denominator.
    mean: Tensor
    variance: Tensor
    denominator: Tensor  # It is only written.


def advance_(x: Moments, correction: float | Tensor, betas: Sequence[float], eps: float) -> None:
    """Update Adam's two moments, the denominator and the gradient's noise in place.

    Args:
        x: The tensors.
        correction: The bias correction of the denominator. It is a tensor on the accelerated path,
            and only then does a GPU use the kernel.
        betas: The decay rates of the mean and of the variance.
        eps: The constant that is added to the denominator.
    """
    if isinstance(correction, Tensor) and takes_kernels(x.mean):
        from asr_core.kernels.gpu import moments as kernels

        kernels.advance_(x, correction, betas, eps)
    else:
        plain_advance_(x, correction, betas, eps)


def plain_advance_(
    x: Moments, correction: float | Tensor, betas: Sequence[float], eps: float
) -> None:
    """Compute `advance_` with torch's operations."""
    x.variance.mul_(betas[1]).addcmul_(x.gradient, x.gradient, value=1 - betas[1])
    torch.sqrt(x.variance, out=x.denominator).mul_(correction).add_(eps)
    x.mean.add_(x.gradient.sub_(x.mean), alpha=1 - betas[0])
    x.gradient.div_(x.denominator)
