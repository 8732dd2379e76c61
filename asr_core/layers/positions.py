"""Where frames are: padding masks and sinusoidal position codes."""

import math

import torch
from torch import Tensor

from asr_core.layers import packing, streaming


def padding_mask(lengths: Tensor, like: Tensor) -> Tensor:
    """(batch, time), True at the padded positions of `like` (batch, time, ...)."""
    if packed := packing.current():
        return (packed.frames.owner < 0)[None]
    steps = torch.arange(like.size(1), device=like.device)
    return steps >= lengths.to(like.device, non_blocking=True)[:, None]


def sinusoids(start: int, stop: int, step: int, like: Tensor) -> Tensor:
    """(positions, dim) codes for `range(start, stop, step)`, as wide as `like`'s last axis."""
    dim = like.size(-1)
    exact = torch.promote_types(like.dtype, torch.float32)  # half floats cannot count frames
    positions = torch.arange(start, stop, step, dtype=exact, device=like.device)
    rates = torch.arange(0, dim, 2, dtype=exact, device=like.device) * (-math.log(10_000) / dim)
    angles = positions[:, None] * rates.exp()
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :dim].to(like.dtype)


def relative_positions(x: Tensor) -> Tensor:
    """(2 * time - 1, dim) codes for the distances from time - 1 down to 1 - time within `x`."""
    if packed := packing.current():  # one more, so that the kernels' tiles are whole
        return sinusoids(packed.longest - 1, -packed.longest - 1, -1, x)
    past = step.left if (step := streaming.current()) else 0
    return sinusoids(past + x.size(1) - 1, -x.size(1), -1, x)
