"""Madam's shrinkage term."""

import torch
from torch import Tensor

_LARGE = 256


def shrink_(x: Tensor, noise: Tensor, gain: Tensor, rate: float, eps: float) -> None:
    """Shrink `x`, given the normalised gradient `noise`, which is overwritten.

    `x` is multiplied along each axis by the noise's Gram matrix for that axis, and scaled by
    `gain` over the noise's power. The step stops where the norm of `x` would grow again.
    Scalars stay tensors throughout, so a GPU is never waited for.
    """
    axes = sum(size > 1 for size in x.shape)
    norm = torch.linalg.vector_norm(noise).clamp(min=1e-30)
    # The products are taken at unit norm. Their true size, power**axes, can overflow float32.
    direction = _along_each_axis(x.squeeze(), noise.mul_(1 / norm).squeeze()).reshape(x.shape)
    power = norm.double() ** 2
    size = rate * gain * power**axes / (power ** (axes - 1) + eps).clamp(min=1e-300)
    flat = direction.flatten()
    overlap, length = size * (x.flatten() @ flat), size**2 * (flat @ flat)
    fraction = (overlap / (length + eps).clamp(min=1e-300)).clamp(max=1)
    x.addcmul_(direction, (fraction * size).to(x.dtype), value=-1)


def _along_each_axis(x: Tensor, z: Tensor) -> Tensor:
    if x.dim() == 0:
        return x.clone()
    if x.dim() == 2:  # Z Z' x Z' Z, grouped so that every inner matrix is the small square one
        if x.size(0) >= x.size(1):
            return z @ ((z.T @ x) @ _gram(z.T))
        return (_gram(z) @ (x @ z.T)) @ z
    for axis in range(x.dim()):
        moved = x.movedim(axis, 0)
        rows, unfolded = moved.reshape(len(moved), -1), z.movedim(axis, 0).reshape(len(moved), -1)
        is_long = len(rows) > rows.size(1)
        product = unfolded @ (unfolded.T @ rows) if is_long else _gram(unfolded) @ rows
        x = product.view(moved.shape).movedim(0, axis)
    return x


def _gram(z: Tensor) -> Tensor:
    """`z @ z.T`. On a CPU a quarter of a large one is mirrored instead of computed."""
    if z.device.type != "cpu" or len(z) < _LARGE:
        return z @ z.T
    half, gram = len(z) // 2, z.new_empty(len(z), len(z))
    torch.mm(z[:half], z.T, out=gram[:half])
    gram[half:, half:] = _gram(z[half:])
    gram[half:, :half] = gram[:half, half:].T
    return gram
