"""Madam's shrinkage term, for a stack of tensors at once. Axis 0 is always the stack's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MIN_ROWS_TO_MIRROR = 256


def spare_sizes(shape: Sequence[int]) -> list[int]:
    """Return the lengths of the three spare buffers that `shrink_` needs for one `shape`."""
    lengths = [length for length in shape if length > 1]
    size = math.prod(lengths)
    if len(lengths) == 2:
        return [size, min(lengths) ** 2, min(lengths) ** 2]
    return [size] * 3


def shrink_(
    x: Tensor, noise: Tensor, target_rms: Tensor, spares: Sequence[Tensor], gain: float, eps: float
) -> None:
    """Shrink each tensor of a stack in place, to cancel the growth that gradient noise causes.

    Each is multiplied along every axis by its noise's Gram matrix for that axis, and scaled by
    `gain` over the noise's power and the square of `target_rms`. The step stops where the norm
    would grow again. Nothing large is allocated, and scalars stay tensors throughout, so the host
    never waits for a GPU.

    Args:
        x: The weights, as (tensors, ...).
        noise: The normalised gradient noise, in the shape of `x`. It is overwritten.
        target_rms: The RMS that each tensor should keep, as (tensors,).
        spares: Three flat buffers, of `spare_sizes` for each tensor. They are overwritten.
        gain: The strength of the shrinkage, which follows from the learning rate.
        eps: The term that keeps denominators from zero.
    """
    shape = [len(x), *(length for length in x.shape[1:] if length > 1)]
    axes = len(shape) - 1
    x = x.flatten(1)
    noise = noise.flatten(1)
    # The products are taken at unit norm. Their true size, power**axes, can overflow float32.
    norm = torch.linalg.vector_norm(noise, dim=1, keepdim=True).clamp_(min=1e-30)
    direction = _multiply_by_grams(x.view(shape), noise.div_(norm).view(shape), spares).view_as(x)

    # The full step is `direction / divisor`.
    inverse_power = norm.double().pow(-2)
    divisor = inverse_power.add(inverse_power.pow(axes), alpha=eps)
    divisor.mul_(target_rms[:, None]).mul_(target_rms[:, None]).div_(gain)
    length = torch.linalg.vector_norm(direction, dim=1, keepdim=True)
    overlap = torch.mul(x, direction, out=noise).sum(dim=1, keepdim=True)
    to_min_norm = overlap / divisor.square().mul_(eps).addcmul_(length, length)
    size = torch.fmin(divisor.reciprocal(), to_min_norm)  # `fmin` ignores the NaN of a 0 / 0.
    x.addcmul_(direction, size.to(x.dtype), value=-1)


def _multiply_by_grams(x: Tensor, z: Tensor, spares: Sequence[Tensor]) -> Tensor:
    """Multiply `x` along each axis by the Gram matrix of `z` for that axis.

    The result is in one of `spares`, and `z` may be overwritten.
    """
    first, second, third = spares
    if x.dim() == 1:
        return _view_as(first, x.shape).copy_(x)
    if x.dim() == 3:  # Z Z' x Z' Z is grouped so that each inner matrix is the small square one.
        if x.size(1) >= x.size(2):
            inner = _product(_product(z.mT, x, first), _gram(z.mT, second), third)
            return _product(z, inner, first)
        inner = _product(_gram(z, second), _product(x, z.mT, first), third)
        return _product(inner, z, first)
    # Each round takes the leading axis, and leaves it last, so the rounds end in the first order.
    shape = x.shape
    z_spare = third
    for axis, length in enumerate(shape[1:], 1):
        rows = x.view(len(x), length, -1)
        z = z.view(len(x), length, -1)
        if length > rows.size(2):
            x = _product(_product(rows.mT, z, z_spare), z.mT, first)
        else:
            x = _product(rows.mT, _gram(z, z_spare), first)
        first, second = second, first
        if axis < len(shape) - 1:
            transposed = _view_as(z_spare, z.mT.shape).copy_(z.mT)
            z_spare = z.view(-1)
            z = transposed
    return x.view(shape)


def _product(left: Tensor, right: Tensor, spare: Tensor) -> Tensor:
    return torch.bmm(left, right, out=_view_as(spare, (*left.shape[:2], right.size(2))))


def _gram(z: Tensor, spare: Tensor) -> Tensor:
    """Return `z @ z.mT`. On a CPU a quarter of a large one is mirrored instead of computed."""
    count, rows, _ = z.shape
    if z.device.type != "cpu" or rows < _MIN_ROWS_TO_MIRROR:
        return _product(z, z.mT, spare)
    half = rows // 2
    gram = _view_as(spare, (count, rows, rows))
    torch.bmm(z[:, :half], z.mT, out=gram[:, :half])
    torch.bmm(z[:, half:], z[:, half:].mT, out=gram[:, half:, half:])
    gram[:, half:, :half] = gram[:, :half, half:].mT
    return gram


def _view_as(spare: Tensor, shape: Sequence[int]) -> Tensor:
    return spare[: math.prod(shape)].view(*shape)
