"""Attention within each utterance of packed rows: relative, causal, or across two layouts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr_core.kernels.masks import HEAD_STEP, Mask
from asr_core.kernels.plain import gradients
from asr_core.kernels.spans import Spans, takes_kernels


class Relative(NamedTuple):
    """The learnt inputs of relative positional attention, as in Transformer-XL."""

    codes: Tensor  # (2 * longest, dim), for the distances from longest - 1 down
    content_bias: Tensor  # (heads, head size)
    position_bias: Tensor


class Pattern(NamedTuple):
    """The layout and the options of an attention: all its inputs that have no gradient."""

    queries: Spans
    keys: Spans
    heads: int
    longest: int  # a multiple of TILE, and no less than any utterance's keys
    causal: bool = False
    locality: float = 0.0  # for relative attention, as in `RelativeAttention`
    dropout: Mask | None = None  # on the weights


def attention(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, relative: Relative | None = None
) -> Tensor:
    """Attend within each utterance, and return (rows, dim) with zeros outside the utterances.

    Args:
        query: (rows, dim), laid out as `pattern.queries` says.
        key: (rows, dim), laid out as `pattern.keys` says.
        value: As `key`.
        pattern: The layouts and the options.
        relative: The position codes and biases, if the scores depend on the distance.
    """
    layout = [*pattern.queries, *pattern.keys, *(pattern.dropout or ())]
    return _forward([query, key, value, *(relative or ())], layout, *pattern[2:6])[0]


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, relative: Relative | None = None
) -> Tensor:
    """Compute `attention` with torch's operations, by padding the utterances again."""

    def by_head(x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        return x.to(dtype).unflatten(-1, (pattern.heads, -1)).transpose(-2, -3)

    q = pattern.queries.padded(query)
    k = pattern.keys.padded(key)
    v = pattern.keys.padded(value)
    scale = (q.size(2) // pattern.heads) ** -0.5
    q = by_head(q) * scale
    k = by_head(k)
    v = by_head(v)
    batch, _, queries, _ = q.shape
    keys = k.size(2)
    heads = torch.arange(pattern.heads, device=q.device)
    positions = torch.arange(max(queries, keys), device=q.device)
    ahead = positions[:keys] - positions[:queries, None]
    if relative:
        codes = by_head(relative.codes[pattern.longest - keys : pattern.longest + keys - 1])
        content = q + scale * relative.content_bias[:, None]
        position = q + scale * relative.position_bias[:, None]
        scores = (position @ codes.mT).gather(3, (ahead + keys - 1).expand(*q.shape[:3], -1))
        scores = scores + content @ k.mT
        if pattern.locality:
            scores = scores - pattern.locality * 0.5 ** heads[:, None, None] * ahead.abs()
    else:
        scores = q @ k.mT
    is_padding = positions[:keys] >= pattern.keys.lengths[:batch, None, None, None]
    is_masked = is_padding | (pattern.causal & (ahead > 0))
    weights = scores.masked_fill(is_masked, -torch.inf).softmax(3)
    mask = pattern.dropout
    if mask:
        rows = pattern.queries.padded(mask.rows)[:, None] + HEAD_STEP * heads[:, None].int()
        weights = weights * mask._replace(rows=rows.flatten()).factors(keys).view_as(weights)
    return pattern.queries.packed((weights @ v).transpose(1, 2).flatten(2)).to(query.dtype)


def _rebuild_pattern(layout: list[Tensor], *options: Any) -> Pattern:
    """Rebuild a `Pattern`, since a custom operator takes only scalars and lists of tensors."""
    count = len(Spans._fields)
    queries = layout[:count]
    keys = layout[count : 2 * count]
    mask = layout[2 * count :]
    pattern = Pattern(Spans(*queries), Spans(*keys), *options)
    return pattern._replace(dropout=Mask(*mask)) if mask else pattern


def _plain(
    pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, *relative: Tensor
) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        return plain_attention(
            query, key, value, pattern, Relative(*relative) if relative else None
        )


@torch.library.custom_op("asr_core::attention", mutates_args=())
def _forward(
    inputs: list[Tensor],
    layout: list[Tensor],
    heads: int,
    longest: int,
    causal: bool,
    locality: float,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log of each softmax's denominator for the backward kernels."""
    pattern = _rebuild_pattern(layout, heads, longest, causal, locality)
    if takes_kernels(inputs[0]):
        from asr_core.kernels.gpu import attention as kernels

        return kernels.forward(inputs, pattern)
    return _plain(pattern, *inputs), inputs[0].new_zeros(len(inputs[0]), heads, dtype=torch.float32)


@torch.library.custom_op("asr_core::attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    deltas: Tensor,
    log_sums: Tensor,
    inputs: list[Tensor],
    layout: list[Tensor],
    heads: int,
    longest: int,
    causal: bool,
    locality: float,
) -> list[Tensor]:
    pattern = _rebuild_pattern(layout, heads, longest, causal, locality)
    if takes_kernels(gradient):
        from asr_core.kernels.gpu import attention as kernels

        return kernels.backward(gradient, deltas, log_sums, inputs, pattern)
    return gradients(lambda *leaves: _plain(pattern, *leaves), inputs, gradient)


@_forward.register_fake
def _(inputs: list[Tensor], layout: list[Tensor], heads: int, *_: Any) -> tuple[Tensor, Tensor]:
    query = inputs[0]
    return query.new_empty(query.shape), query.new_empty(len(query), heads, dtype=torch.float32)


@_backward.register_fake
def _(gradient: Tensor, deltas: Tensor, log_sums: Tensor, inputs: list[Tensor], *_: Any) -> Any:
    return [each.new_empty(each.shape) for each in inputs]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, layout, *ctx.options = inputs
    ctx.count = len(tensors)
    ctx.save_for_backward(*output, *tensors, *layout)


def _autograd_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Any, ...]:
    result, log_sums, *saved = ctx.saved_tensors
    inputs = saved[: ctx.count]
    layout = saved[ctx.count :]
    heads = ctx.options[0]
    deltas = (gradient.float() * result.float()).unflatten(1, (heads, -1)).sum(2)
    d_inputs = _backward(gradient, deltas, log_sums, inputs, layout, *ctx.options)
    return d_inputs, [None] * len(layout), *[None] * len(ctx.options)


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
