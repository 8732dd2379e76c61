"""Madam's shrinkage term."""

import torch
from torch import Tensor


def shrinkage(x: Tensor, noise: Tensor, gain: Tensor, rate: float, eps: float) -> Tensor:
    """What to subtract from `x`, given the normalised gradient `noise`, which is overwritten.

    `x` is multiplied along each axis by the noise's Gram matrix for that axis, and scaled by
    `gain` over the noise's power. The step stops where the norm of `x` would grow again.
    Scalars stay tensors throughout, so a GPU is never waited for.
    """
    axes = sum(size > 1 for size in x.shape)
    norm = torch.linalg.vector_norm(noise).clamp(min=1e-30)
    # The products are taken at unit norm. Their true size, power**axes, can overflow float32.
    direction = _along_each_axis(x.squeeze(), noise.div_(norm).squeeze()).reshape(x.shape)
    power = norm.double() ** 2
    size = rate * gain * power**axes / (power ** (axes - 1) + eps).clamp(min=1e-300)
    flat = direction.flatten()
    overlap, length = size * (x.flatten() @ flat), size**2 * (flat @ flat)
    fraction = (overlap / (length + eps).clamp(min=1e-300)).clamp(max=1)
    return direction.mul_((fraction * size).to(x.dtype))


def _along_each_axis(x: Tensor, z: Tensor) -> Tensor:
    if x.dim() == 0:
        return x.clone()
    if x.dim() == 2:  # Z Z' x Z' Z, grouped so that every inner matrix is the small square one
        if x.size(0) >= x.size(1):
            return z @ ((z.T @ x) @ (z.T @ z))
        return ((z @ z.T) @ (x @ z.T)) @ z
    for axis in range(x.dim()):
        moved = x.movedim(axis, 0)
        rows, unfolded = moved.reshape(len(moved), -1), z.movedim(axis, 0).reshape(len(moved), -1)
        product = torch.linalg.multi_dot([unfolded, unfolded.T, rows])
        x = product.view(moved.shape).movedim(0, axis)
    return x
