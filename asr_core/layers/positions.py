"""Padding masks and sinusoidal positional encodings."""

import math

import torch
from torch import Tensor

from asr_core.layers import packing, streaming


def padding_mask(lengths: Tensor, like: Tensor) -> Tensor:
    """Return a (batch, time) mask that is true at the padded frames.

    Args:
        lengths: (batch,), the frames of each utterance.
        like: A padded (batch, time, ...) tensor, which gives the time and the device.
    """
    if packed := packing.current():
        return (packed.frames.owner < 0)[None]
    steps = torch.arange(like.size(1), device=like.device)
    return steps >= lengths.to(like.device, non_blocking=True)[:, None]


def sinusoids(start: int, stop: int, step: int, like: Tensor) -> Tensor:
    """Return (positions, dim) codes for `range(start, stop, step)`, as wide as `like` is."""
    dim = like.size(-1)
    dtype = torch.promote_types(like.dtype, torch.float32)  # Half floats cannot count frames.
    positions = torch.arange(start, stop, step, dtype=dtype, device=like.device)
    rates = torch.arange(0, dim, 2, dtype=dtype, device=like.device) * (-math.log(10_000) / dim)
    angles = positions[:, None] * rates.exp()
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :dim].to(like.dtype)


def relative_positions(x: Tensor) -> Tensor:
    """Return (2 * time - 1, dim) codes for the distances from time - 1 down to 1 - time.

    Args:
        x: (batch, time, dim), the input of the attention that takes the codes.
    """
    if packed := packing.current():  # One more code fills the kernels' last tile.
        return sinusoids(packed.longest - 1, -packed.longest - 1, -1, x)
    step = streaming.current()
    past = step.chunks.left if step else 0
    return sinusoids(past + x.size(1) - 1, -x.size(1), -1, x)
