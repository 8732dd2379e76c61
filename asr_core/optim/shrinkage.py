"""Madam's shrinkage term, for a stack of tensors at once. Axis 0 is always the stack's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_LARGE = 256


def spare_sizes(shape: Sequence[int]) -> list[int]:
    """The elements in each of the three spare buffers that `shrink_` needs for one tensor."""
    lengths = [length for length in shape if length > 1]
    size = math.prod(lengths)
    if len(lengths) == 2:
        return [size, min(lengths) ** 2, min(lengths) ** 2]
    return [size] * 3


def shrink_(
    x: Tensor, noise: Tensor, target_rms: Tensor, spares: Sequence[Tensor], gain: float, eps: float
) -> None:
    """Shrink each tensor of the stack `x`, given the normalised gradient `noise`.

    Each is multiplied along every axis by its noise's Gram matrix for that axis, and scaled by
    `gain` over the noise's power and the square of `target_rms`. The step stops where its norm
    would grow again. `noise` and the flat `spares` are overwritten. Nothing large is allocated,
    and scalars stay tensors throughout, so a GPU is never waited for.
    """
    shape = [len(x), *(length for length in x.shape[1:] if length > 1)]
    x, noise, axes = x.flatten(1), noise.flatten(1), len(shape) - 1
    # The products are taken at unit norm. Their true size, power**axes, can overflow float32.
    norm = torch.linalg.vector_norm(noise, dim=1, keepdim=True).clamp_(min=1e-30)
    direction = _along_each_axis(x.view(shape), noise.div_(norm).view(shape), spares).view_as(x)

    # The full step is `direction / divisor`.
    inverse_power = norm.double().pow(-2)
    divisor = inverse_power.add(inverse_power.pow(axes), alpha=eps)
    divisor.mul_(target_rms[:, None]).mul_(target_rms[:, None]).div_(gain)
    length = torch.linalg.vector_norm(direction, dim=1, keepdim=True)
    overlap = torch.mul(x, direction, out=noise).sum(dim=1, keepdim=True)
    to_least_norm = overlap / divisor.square().mul_(eps).addcmul_(length, length)
    size = torch.fmin(divisor.reciprocal(), to_least_norm)  # which passes over a 0 / 0
    x.addcmul_(direction, size.to(x.dtype), value=-1)


def _along_each_axis(x: Tensor, z: Tensor, spares: Sequence[Tensor]) -> Tensor:
    """The result is in one of `spares`. `z` may be overwritten."""
    first, second, third = spares
    if x.dim() == 1:
        return _shaped(first, x.shape).copy_(x)
    if x.dim() == 3:  # Z Z' x Z' Z, grouped so that every inner matrix is the small square one
        if x.size(1) >= x.size(2):
            inner = _product(_product(z.mT, x, first), _gram(z.mT, second), third)
            return _product(z, inner, first)
        inner = _product(_gram(z, second), _product(x, z.mT, first), third)
        return _product(inner, z, first)
    # Each round takes the leading axis, and leaves it last, so the rounds end in the first order.
    shape, beside_z = x.shape, third
    for round_, length in enumerate(shape[1:], 1):
        rows, z = x.view(len(x), length, -1), z.view(len(x), length, -1)
        if length > rows.size(2):
            x = _product(_product(rows.mT, z, beside_z), z.mT, first)
        else:
            x = _product(rows.mT, _gram(z, beside_z), first)
        first, second = second, first
        if round_ < len(shape) - 1:
            z, beside_z = _shaped(beside_z, z.mT.shape).copy_(z.mT), z.view(-1)
    return x.view(shape)


def _product(left: Tensor, right: Tensor, spare: Tensor) -> Tensor:
    return torch.bmm(left, right, out=_shaped(spare, (*left.shape[:2], right.size(2))))


def _gram(z: Tensor, spare: Tensor) -> Tensor:
    """`z @ z.mT`. On a CPU a quarter of a large one is mirrored instead of computed."""
    count, rows, _ = z.shape
    if z.device.type != "cpu" or rows < _LARGE:
        return _product(z, z.mT, spare)
    half, gram = rows // 2, _shaped(spare, (count, rows, rows))
    torch.bmm(z[:, :half], z.mT, out=gram[:, :half])
    torch.bmm(z[:, half:], z[:, half:].mT, out=gram[:, half:, half:])
    gram[:, half:, :half] = gram[:, :half, half:].mT
    return gram


def _shaped(spare: Tensor, shape: Sequence[int]) -> Tensor:
    return spare[: math.prod(shape)].view(*shape)
