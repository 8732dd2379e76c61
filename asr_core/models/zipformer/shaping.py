"""Modules that change only the gradient, to keep activations and scales within their ranges.

icefall takes their statistics over a whole micro-batch, padding included. Here they are those of
each utterance's own frames, so that a batch can be split at will.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.models.zipformer.draws import Draws, Ramp
from asr_core.models.zipformer.frames import Frames, Named

Bounds = tuple[Ramp, Ramp]

_BALANCER_CHANCE: Ramp = {0: 0.5, 8000: 0.125}
_BALANCER_SCALE = 0.04
# For normal values these turn a share of positive ones into a mean over the deviation, and a mean
# size into a root mean square.
_SHARE_TO_MEAN = 0.8139535143
_SIZE_TO_RMS = 1.25331413732
_WHITEN_CHANCE = 0.25
_RANGE_CHANCE = 0.6
_TINY = 1e-20
# Where all directions are alike, whitening's gradient is rounding noise, and must stay small.
_MIN_UNEVENNESS = 0.01


class Balancer(Named):
    """Pushes each channel's share of positive values, and its mean size, into their bounds.

    Args:
        positive: The least and the greatest share of positive values.
        size: The least and the greatest mean absolute value.
        chance: How often it acts.
    """

    def __init__(self, positive: Bounds, size: Bounds, chance: Ramp = _BALANCER_CHANCE) -> None:
        super().__init__()
        self._bounds = positive, size
        self._chance = chance

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """Return `x` (batch, time, ..., channels) as it is."""
        draws = frames.draws
        if not (draws and draws.happens(self.name, self._chance)):
            return x
        positive, size = ([draws.value(each) for each in pair] for pair in self._bounds)
        return _Shaped.apply(x, frames.valid, partial(balance, positive=positive, size=size))


class Whiten(Named):
    """Pushes the covariance of the channels towards a multiple of the identity.

    Args:
        limits: How uneven it may be at first and in the end, where 1 is white.
        scale: The size of the push, relative to the gradient.
        groups: The number of groups of channels, each with a covariance of its own.
    """

    def __init__(self, limits: tuple[float, float], scale: float = 0.01, groups: int = 1) -> None:
        super().__init__()
        self._limit: Ramp = {0: limits[0], 20_000: limits[1]}
        self._whiten = partial(whiten, scale=scale, groups=groups)

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """Return `x` (batch, time, ..., channels) as it is."""
        draws = frames.draws
        if not (draws and draws.happens(self.name, _WHITEN_CHANCE)):
            return x
        return _Shaped.apply(x, frames.valid, partial(self._whiten, limit=draws.value(self._limit)))


class _Shaped(torch.autograd.Function):
    """The identity, whose gradient passes through a function of the activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, valid: Tensor, shape: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(x, valid)
        ctx.shape = shape
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, valid = ctx.saved_tensors
        dtype = torch.promote_types(x.dtype, torch.float32)
        rows = x.flatten(1, -2).to(dtype)
        valid = valid.repeat_interleave(rows.size(1) // x.size(1), 1).to(dtype)
        shaped = ctx.shape(rows, valid, gradient.flatten(1, -2).to(dtype))
        return shaped.to(gradient.dtype).view(x.shape), None, None


def balance(
    x: Tensor, valid: Tensor, gradient: Tensor, *, positive: Sequence[float], size: Sequence[float]
) -> Tensor:
    """Return the gradient behind a `Balancer`.

    Args:
        x: The activations, as (batch, frames, channels).
        valid: (batch, frames, 1), with 0 for padding.
        gradient: The gradient that arrives, like `x`. It is 0 for padding.
        positive: The bounds on the share of positive values.
        size: The bounds on the mean absolute value.
    """
    averaging = _averaging(valid)
    mean = averaging @ x
    centred = x - mean
    variance = (averaging @ centred.square()).clamp_(min=_TINY)
    deviation = variance.sqrt()
    mean_square = torch.addcmul(variance, mean, mean)
    offset = mean / deviation
    offset_side = _side(offset, *map(_share_to_offset, positive))
    size_side = _side(mean_square, *((_SIZE_TO_RMS * each) ** 2 for each in size)) / mean_square
    # The penalty's gradient is a straight line in the standardised activations.
    intercept = offset_side + size_side * mean * deviation
    slope = size_side * variance - offset_side * offset
    factor = _BALANCER_SCALE / torch.hypot(intercept, slope).clamp_(min=_TINY)
    push = torch.addcmul(factor * intercept, centred, factor * slope / deviation, out=centred)
    return push.mul_(gradient.abs()).add_(gradient)


def whiten(
    x: Tensor, valid: Tensor, gradient: Tensor, *, limit: float, scale: float, groups: int
) -> Tensor:
    """Return the gradient behind a `Whiten`. The first three arguments are those of `balance`.

    Args:
        x: The activations.
        valid: 0 for padding.
        gradient: The gradient that arrives.
        limit: The unevenness from which on it acts.
        scale: The size of the push, relative to the gradient.
        groups: The number of groups of channels.
    """
    x = (x - _averaging(valid) @ x).mul_(valid)
    x /= _norms(x).clamp_(min=_TINY)  # Now the covariance has a trace of 1.
    grouped = x.unflatten(2, (groups, -1)).transpose(1, 2)
    if grouped.size(2) < grouped.size(3):  # The frames' Gram matrix is smaller, and does as well.
        gram = grouped @ grouped.mT
        push = gram @ grouped
    else:
        gram = grouped.mT @ grouped
        push = grouped @ gram
    energy = _norms(gram).square_()
    push = push.transpose(1, 2).flatten(2).addcmul_(x, energy, value=-1)
    is_uneven = x.size(2) * energy >= limit
    size = torch.maximum(_norms(push), _MIN_UNEVENNESS * energy).clamp_(min=_TINY)
    return push.mul_(scale * is_uneven * _norms(gradient) / size).add_(gradient)


def penalize(x: Tensor, valid: Tensor, limit: float, penalty: float) -> Tensor:
    """Return `x`, whose gradient gets `penalty` where it is `valid` and beyond ±`limit`."""
    with torch.no_grad():
        sides = _side(x, -limit, limit).mul_(valid).to(torch.int8)
    return _Penalized.apply(x, sides, penalty)


class _Penalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sides: Tensor, penalty: float) -> Tensor:
        ctx.save_for_backward(sides)
        ctx.penalty = penalty
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.add(ctx.saved_tensors[0], alpha=ctx.penalty), None, None


class Bounded(Named):
    """A module whose parameter `scale` is to stay within `bounds`. See `limit_ranges`."""

    scale: nn.Parameter
    bounds: Bounds


@torch.no_grad()
def limit_ranges(modules: Sequence[Bounded], draws: Draws) -> None:
    """Turn the gradient of each scale that has left its bounds so that it leads back.

    A sum over micro-batches would turn otherwise than its parts, so this needs the whole update's.
    """
    by_bounds: dict[tuple[float, float], list[tuple[Tensor, Tensor]]] = {}
    for each in modules:
        if each.scale.grad is not None and draws.happens(each.name, _RANGE_CHANCE):
            low, high = map(draws.value, each.bounds)
            by_bounds.setdefault((low, high), []).append((each.scale, each.scale.grad))
    for (low, high), pairs in by_bounds.items():
        scales, gradients = ([x.view(-1) for x in column] for column in zip(*pairs, strict=True))
        limited = limit_range(torch.cat(scales), torch.cat(gradients), low, high)
        torch._foreach_copy_(gradients, limited.split([len(x) for x in gradients]))


def limit_range(x: Tensor, gradient: Tensor, low: float, high: float) -> Tensor:
    """Return `gradient`, with the sign that leads back where `x` is not from `low` to `high`."""
    side = _side(x, low, high)
    return torch.where(side == 0, gradient, side * gradient.abs())


def _side(x: Tensor, low: float, high: float) -> Tensor:
    """Return -1 where `x` is below `low`, 1 where it is above `high`, and else 0."""
    return (x - x.clamp(low, high)).sign_()


def _share_to_offset(share: float) -> float:
    return _SHARE_TO_MEAN * math.log((2 * share + 1e-10) / (2 - 2 * share + 1e-10)) / 2


def _averaging(valid: Tensor) -> Tensor:
    """Return the (batch, 1, frames) matrices that take the mean over each utterance's frames."""
    return (valid / valid.sum(1, keepdim=True).clamp_(min=1)).mT


def _norms(x: Tensor) -> Tensor:
    """Return the norm of each utterance's part of `x`, as (batch, 1, 1)."""
    by_row = torch.linalg.vector_norm(x, dim=-1)  # One running sum would lose digits.
    return by_row.square_().flatten(1).sum(1).sqrt_()[:, None, None]
