"""Attention within each utterance of packed rows: relative, causal, or across two layouts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr_core.kernels.masks import HEAD_STEP, Mask
from asr_core.kernels.plain import Tensors, gradients
from asr_core.kernels.spans import Spans, takes_kernels


class Relative(NamedTuple):
    codes: Tensor  # (2 * longest, dim), for the distances from longest - 1 down
    content_bias: Tensor  # (heads, head size)
    position_bias: Tensor


class Pattern(NamedTuple):
    """All about an attention that has no gradient."""

    queries: Spans
    keys: Spans
    heads: int
    longest: int  # no utterance has more keys; a multiple of TILE
    causal: bool = False
    locality: float = 0.0  # of a relative one, as in `RelativeAttention`
    dropout: Mask | None = None  # on the weights


def attention(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, relative: Relative | None = None
) -> Tensor:
    """Each is (rows, dim), and so is the result, which is 0 outside the utterances."""
    numbers = [*pattern.queries, *pattern.keys, *(pattern.dropout or ())]
    return _forward([query, key, value, *(relative or ())], numbers, *pattern[2:6])[0]


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, relative: Relative | None = None
) -> Tensor:
    """It pads the utterances again."""

    def by_head(x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        return x.to(wide).unflatten(-1, (pattern.heads, -1)).transpose(-2, -3)

    q, (k, v) = pattern.queries.padded(query), map(pattern.keys.padded, (key, value))
    q, k, v = by_head(q) * (q.size(2) // pattern.heads) ** -0.5, by_head(k), by_head(v)
    (count, _, queries, size), keys = q.shape, k.size(2)
    heads, places = (torch.arange(n, device=q.device) for n in (pattern.heads, max(queries, keys)))
    ahead = places[:keys] - places[:queries, None]
    if relative:
        codes = by_head(relative.codes[pattern.longest - keys : pattern.longest + keys - 1])
        content, position = (q + size**-0.5 * bias[:, None] for bias in relative[1:])
        scores = (position @ codes.mT).gather(3, (ahead + keys - 1).expand(*q.shape[:3], -1))
        scores = scores + content @ k.mT
        if pattern.locality:
            scores = scores - pattern.locality * 0.5 ** heads[:, None, None] * ahead.abs()
    else:
        scores = q @ k.mT
    unseen = places[:keys] >= pattern.keys.lengths[:count, None, None, None]
    weights = scores.masked_fill(unseen | (pattern.causal & (ahead > 0)), -torch.inf).softmax(3)
    if mask := pattern.dropout:
        rows = pattern.queries.padded(mask.rows)[:, None] + HEAD_STEP * heads[:, None].int()
        weights = weights * mask._replace(rows=rows.flatten()).factors(keys).view_as(weights)
    return pattern.queries.packed((weights @ v).transpose(1, 2).flatten(2)).to(query.dtype)


def _pattern(numbers: list[Tensor], *options: Any) -> Pattern:
    """An operator takes only lists of tensors, and scalars."""
    count = len(Spans._fields)
    queries, keys, mask = numbers[:count], numbers[count : 2 * count], numbers[2 * count :]
    pattern = Pattern(Spans(*queries), Spans(*keys), *options)
    return pattern._replace(dropout=Mask(*mask)) if mask else pattern


def _plain(pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, *more: Tensor) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        return plain_attention(query, key, value, pattern, Relative(*more) if more else None)


@torch.library.custom_op("asr_core::attention", mutates_args=())
def _forward(
    inputs: Tensors, numbers: Tensors, heads: int, longest: int, causal: bool, near: float
) -> tuple[Tensor, Tensor]:
    """Also returns the logarithm of each softmax's denominator, which the kernels need again."""
    pattern = _pattern(numbers, heads, longest, causal, near)
    if takes_kernels(inputs[0]):
        from asr_core.kernels.gpu import attention as kernels

        return kernels.forward(inputs, pattern)
    return _plain(pattern, *inputs), inputs[0].new_zeros(len(inputs[0]), heads, dtype=torch.float32)


@torch.library.custom_op("asr_core::attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    means: Tensor,
    totals: Tensor,
    inputs: Tensors,
    numbers: Tensors,
    heads: int,
    longest: int,
    causal: bool,
    near: float,
) -> Tensors:
    pattern = _pattern(numbers, heads, longest, causal, near)
    if takes_kernels(gradient):
        from asr_core.kernels.gpu import attention as kernels

        return kernels.backward(gradient, means, totals, inputs, pattern)
    return gradients(lambda *leaves: _plain(pattern, *leaves), inputs, gradient)


@_forward.register_fake
def _(inputs: list[Tensor], numbers: list[Tensor], heads: int, *_: Any) -> tuple[Tensor, Tensor]:
    query = inputs[0]
    return query.new_empty(query.shape), query.new_empty(len(query), heads, dtype=torch.float32)


@_backward.register_fake
def _(gradient: Tensor, means: Tensor, totals: Tensor, inputs: list[Tensor], *_: Any) -> Any:
    return [each.new_empty(each.shape) for each in inputs]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, numbers, *ctx.options = inputs
    ctx.count = len(tensors)
    ctx.save_for_backward(*output, *tensors, *numbers)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Any, ...]:
    result, totals, *saved = ctx.saved_tensors
    inputs, numbers = saved[: ctx.count], saved[ctx.count :]
    means = (gradient.float() * result.float()).unflatten(1, (ctx.options[0], -1)).sum(2)
    found = _backward(gradient, means, totals, inputs, numbers, *ctx.options)
    return found, [None] * len(numbers), *[None] * len(ctx.options)


_forward.register_autograd(_differentiate, setup_context=_keep)
