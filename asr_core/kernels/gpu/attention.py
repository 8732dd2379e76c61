"""Flash attention over packed rows.

The backward pass writes the scores' gradient out once. The queries' and the codes' gradients are
then sums that one program each can own, so nothing is added atomically.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr_core.kernels.gpu.attention_tiles import (
    NEVER,
    TILE,
    Form,
    Rows,
    biased,
    dropout_factors,
    get,
    locate,
    product,
    put,
    score_rows,
    scores,
    span,
)

WIDEST_HEAD = 128
_MOST_PARTS, _TILES_PER_PART = 16, 24
_STAGES = {"attend": 2, "d_keys": 1, "d_queries": 2, "d_codes": 1}


class Given(NamedTuple):
    query: Any
    key: Any
    value: Any
    codes: Any
    content_bias: Any
    position_bias: Any
    queries: Any
    keys: Any
    dropout: Any


@triton.jit
def _attend(given: tl.tuple, result: tl.tuple, totals: tl.tensor, F: tl.constexpr) -> None:
    utterance, i0 = locate(tl.program_id(0), given.queries, F.B)
    first, length = span(given.queries, utterance)
    if i0 >= length:
        return
    key_first, keys = span(given.keys, utterance)
    i = i0 + tl.arange(0, F.B)
    query = get(given.query, first, i, length, F)
    content, position = biased(query, given.content_bias, F), biased(query, given.position_bias, F)
    top, total = tl.full([F.B], NEVER, tl.float32), tl.full([F.B], 0, tl.float32)
    mixed = tl.full([F.B, F.W], 0, tl.float32)
    end = keys
    if F.CAUSAL:
        end = tl.minimum(keys, i0 + F.B)
    for j0 in range(0, end, F.B):
        j = j0 + tl.arange(0, F.B)
        key = get(given.key, key_first, j, keys, F)
        found = scores(content, position, key, given.codes, i0, j0, keys, F)
        new_top = tl.maximum(top, tl.max(found, 1))
        weights, fade = tl.exp2(found - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * fade + tl.sum(weights, 1), new_top
        if F.DROPOUT:
            weights *= dropout_factors(given.dropout, first, i, length, j)
        value = get(given.value, key_first, j, keys, F)
        mixed = product(weights.to(value.dtype), value, mixed * fade[:, None])
    total = tl.maximum(total, 1e-30)
    put(result, first, i, length, mixed / total[:, None], F)
    tl.store(totals + (first + i) * F.H + tl.program_id(1), top + tl.log2(total), mask=i < length)


@triton.jit
def _d_keys(
    given: tl.tuple,
    gradient: tl.tuple,
    totals: tl.tensor,
    means: tl.tensor,
    d_key: tl.tuple,
    d_value: tl.tuple,
    d_scores: tl.tensor,
    F: tl.constexpr,
) -> None:
    utterance, j0 = locate(tl.program_id(0), given.keys, F.B)
    key_first, keys = span(given.keys, utterance)
    if j0 >= keys:
        return
    first, length = span(given.queries, utterance)
    j = j0 + tl.arange(0, F.B)
    key, value = get(given.key, key_first, j, keys, F), get(given.value, key_first, j, keys, F)
    for_key, for_value = tl.full([F.B, F.W], 0, tl.float32), tl.full([F.B, F.W], 0, tl.float32)
    for i0 in range(0, length, F.B):
        i = i0 + tl.arange(0, F.B)
        query, above = get(given.query, first, i, length, F), get(gradient, first, i, length, F)
        content = biased(query, given.content_bias, F)
        position = biased(query, given.position_bias, F)
        found = scores(content, position, key, given.codes, i0, j0, keys, F)
        row = (first + i) * F.H + tl.program_id(1)
        weights = tl.exp2(found - tl.load(totals + row, mask=i < length, other=-NEVER)[:, None])
        kept, d_weights = weights, product(above, tl.trans(value))
        if F.DROPOUT:
            factors = dropout_factors(given.dropout, first, i, length, j)
            kept, d_weights = weights * factors, d_weights * factors
        mean = tl.load(means + row, mask=i < length, other=0.0)[:, None]
        d_found = (weights * (d_weights - mean) * F.D**-0.5).to(key.dtype)
        for_value = product(tl.trans(kept.to(key.dtype)), above, for_value)
        for_key = product(tl.trans(d_found), content, for_key)
        tl.store(score_rows(d_scores, first, i, F) + j[None, :], d_found, (i < length)[:, None])
    put(d_key, key_first, j, keys, for_key, F)
    put(d_value, key_first, j, keys, for_value, F)


@triton.jit
def _d_queries(
    given: tl.tuple, d_scores: tl.tensor, d_query: tl.tuple, d_biases: tl.tensor, F: tl.constexpr
) -> None:
    """`d_biases` is (programs, 2, heads, W): each program's part of the two biases' gradients."""
    utterance, i0 = locate(tl.program_id(0), given.queries, F.B)
    first, length = span(given.queries, utterance)
    if i0 >= length:
        return
    key_first, keys = span(given.keys, utterance)
    n = tl.arange(0, F.B)
    rows, inside = score_rows(d_scores, first, i0 + n, F), (i0 + n < length)[:, None]
    total = tl.full([F.B, F.W], 0, tl.float32)
    for j0 in range(0, keys, F.B):
        d_found = tl.load(rows + (j0 + n)[None, :], mask=inside, other=0.0)
        total = product(d_found, get(given.key, key_first, j0 + n, keys, F), total)
    if F.RELATIVE:
        by_position = tl.full([F.B, F.W], 0, tl.float32)
        for r0 in range(0, keys + F.B - 1, F.B):  # skewed, so that a column has one distance
            j = r0 + n[None, :] + n[:, None] - (F.B - 1)
            d_found = tl.load(rows + j, mask=inside & (j >= 0) & (j < keys), other=0.0)
            band = get(given.codes, 0, F.LONGEST - F.B - i0 + r0 + n, 2 * F.LONGEST, F)
            by_position = product(d_found, band, by_position)
        part = d_biases + (tl.program_id(0) * 2 * F.H + tl.program_id(1)) * F.W + tl.arange(0, F.W)
        tl.store(part, tl.sum(total, 0))
        tl.store(part + F.H * F.W, tl.sum(by_position, 0))
        total += by_position
    put(d_query, first, i0 + n, length, total, F)


@triton.jit
def _d_codes(
    given: tl.tuple, d_scores: tl.tensor, parts: tl.tuple, programs: tl.tensor, F: tl.constexpr
) -> None:
    """Program (r, head, part) sums B codes' gradients over its part of all the queries."""
    n = tl.arange(0, F.B)
    r0, total = F.B * tl.program_id(0), tl.full([F.B, F.W], 0, tl.float32)
    for program in range(tl.program_id(2), programs, tl.num_programs(2)):
        utterance, i0 = locate(program, given.queries, F.B)
        first, length = span(given.queries, utterance)
        j0 = r0 - F.LONGEST + 1 + i0
        if (j0 + 2 * F.B - 2 >= 0) & (j0 < length) & (i0 < length):
            i, j = i0 + n, j0 + n[None, :] + n[:, None]
            inside = (i < length)[:, None] & (j >= 0) & (j < length)
            d_found = tl.load(score_rows(d_scores, first, i, F) + j, mask=inside, other=0.0)
            position = biased(get(given.query, first, i, length, F), given.position_bias, F)
            total = product(tl.trans(d_found), position, total)
    put(parts, tl.program_id(2) * 2 * F.LONGEST, r0 + n, 2 * F.LONGEST, total, F)


def forward(inputs: list[Tensor], pattern: Any) -> tuple[Tensor, Tensor]:
    (given, form), query = _arguments(inputs, pattern), inputs[0]
    result = query.new_zeros(query.shape)
    totals = query.new_empty(len(query), form.H, dtype=torch.float32)
    grid = _programs(pattern.queries, form), form.H
    _attend[grid](given, _rows(result), totals, form, **_options("attend", form))
    return result, totals


def backward(
    gradient: Tensor, means: Tensor, totals: Tensor, inputs: list[Tensor], pattern: Any
) -> list[Tensor]:
    (given, form), query = _arguments(inputs, pattern), inputs[0]
    found = [each.new_zeros(each.shape) for each in inputs[:3]]
    d_query, d_key, d_value = map(_rows, found)
    d_scores = query.new_empty(len(query), form.H, form.LONGEST)
    known = given, _rows(gradient), totals, means.contiguous()
    grid = _programs(pattern.keys, form), form.H
    _d_keys[grid](*known, d_key, d_value, d_scores, form, **_options("d_keys", form))

    programs = _programs(pattern.queries, form)
    d_biases = totals.new_zeros(programs, 2, form.H, form.W) if form.RELATIVE else totals
    options = _options("d_queries", form)
    _d_queries[programs, form.H](given, d_scores, d_query, d_biases, form, **options)
    if not form.RELATIVE:
        return found

    codes, *biases = inputs[3:]
    parts = totals.new_empty(min(_MOST_PARTS, triton.cdiv(programs, _TILES_PER_PART)), *codes.shape)
    grid_of_codes = len(codes) // form.B, form.H, len(parts)
    options = _options("d_codes", form)
    _d_codes[grid_of_codes](given, d_scores, _rows(parts.flatten(0, 1)), programs, form, **options)
    found.append(parts.sum(0).to(codes.dtype))
    return found + [d_biases[:, n, :, : form.D].sum(0).to(x.dtype) for n, x in enumerate(biases)]


def _arguments(inputs: list[Tensor], pattern: Any) -> tuple[Given, Form]:
    query, is_relative = inputs[0], len(inputs) > 3
    if (size := query.size(1) // pattern.heads) > WIDEST_HEAD:
        raise NotImplementedError(f"attention has no kernel for heads wider than {WIDEST_HEAD}")
    width = max(16, triton.next_power_of_2(size))
    # Within the shared memory of any Ampere.
    rows = 64 if query.element_size() == 2 else 32 if width <= 64 else 16
    switches = is_relative, pattern.causal, pattern.locality, pattern.dropout is not None
    # What a form does not read must be something all the same.
    codes, *biases = (each.contiguous() for each in inputs[3:]) if is_relative else [query] * 3
    known = *map(_rows, (*inputs[:3], codes)), *biases, pattern.queries, pattern.keys
    given = Given._make([*known, pattern.dropout or query])
    return given, Form(pattern.heads, size, width, rows, pattern.longest, *switches)


def _rows(matrix: Tensor) -> Rows:
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return Rows(matrix, matrix.stride(0))


def _programs(layout: Any, form: Form) -> int:
    return len(layout.tile_owner) * (TILE.value // form.B)


def _options(kernel: str, form: Form) -> dict[str, int]:
    return {"num_warps": 4, "num_stages": _STAGES[kernel] if form.W <= 64 else 1}
