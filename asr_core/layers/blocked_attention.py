"""Relative attention for a CPU, which has no fused kernel for a bias that needs a gradient.

It takes one utterance and one block of queries at a time. So it skips the padding, multiplies
only by the distances that the block can reach, and its temporaries stay in the cache.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

BLOCK = 128
_Index = tuple[int, slice, slice]


class BlockedAttention(torch.autograd.Function):
    """Relative attention, a block of queries at a time, with its own backward pass.

    Queries, keys and values are (batch, heads, time, size), and the position codes are (heads, 2 *
    time - 1, size).
    """

    @staticmethod
    def forward(
        ctx: Any,
        content_query: Tensor,
        position_query: Tensor,
        key: Tensor,
        value: Tensor,
        codes: Tensor,
        penalties: Tensor | None,
        lengths: list[int],
    ) -> Tensor:
        ctx.lengths = lengths
        ctx.scale = key.size(-1) ** -0.5
        attended = torch.zeros_like(content_query)
        all_weights = []
        for queries, keys, band in _blocks(lengths, key.size(2)):
            by_distance = position_query[queries] @ codes[:, band].mT
            if penalties is not None:
                by_distance -= penalties[..., band]
            scores = _view_by_key(by_distance).baddbmm(
                content_query[queries], key[keys].mT, alpha=ctx.scale
            )
            weights = scores.softmax(-1)
            attended[queries] = weights @ value[keys]
            if any(ctx.needs_input_grad):
                all_weights.append(weights)
        ctx.save_for_backward(
            content_query, position_query, key, value, codes, attended, *all_weights
        )
        return attended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        content_query, position_query, key, value, codes, attended, *all_weights = ctx.saved_tensors
        inputs = content_query, position_query, key, value, codes
        d_content, d_position, d_key, d_value, d_codes = map(torch.zeros_like, inputs)
        deltas = (gradient * attended).sum(-1, keepdim=True)  # for softmax's gradient
        blocks = _blocks(ctx.lengths, key.size(2))
        for (queries, keys, band), weights in zip(blocks, all_weights, strict=True):
            d_value[keys].add_(weights.mT @ gradient[queries])
            d_scores = (gradient[queries] @ value[keys].mT).sub_(deltas[queries]).mul_(weights)
            d_content[queries] = d_scores @ key[keys]
            d_key[keys].add_(d_scores.mT @ content_query[queries], alpha=ctx.scale)
            d_by_distance = d_scores.new_zeros(*d_scores.shape[:2], band.stop - band.start)
            _view_by_key(d_by_distance).copy_(d_scores)
            d_position[queries] = d_by_distance @ codes[:, band]
            d_codes[:, band].add_(d_by_distance.mT @ position_query[queries])
        return d_content.mul_(ctx.scale), d_position, d_key, d_value, d_codes, None, None


def _blocks(lengths: list[int], time: int) -> Iterator[tuple[_Index, _Index, slice]]:
    """Yield the index of each block's queries, of its keys, and of the distances between them."""
    heads = slice(None)
    for row, length in enumerate(lengths):
        count = -(-length // BLOCK)
        for number in range(count):
            start = length * number // count
            stop = length * (number + 1) // count
            band = slice(time - stop, time - 1 - start + length)
            yield (row, heads, slice(start, stop)), (row, heads, slice(length)), band


def _view_by_key(by_distance: Tensor) -> Tensor:
    """View scores by distance as (heads, queries, keys). Each row starts a column earlier."""
    heads, queries, width = by_distance.shape
    size = (heads, queries, width - queries + 1)
    strides = (queries * width, width - 1, 1)
    return by_distance.as_strided(size, strides, queries - 1)
