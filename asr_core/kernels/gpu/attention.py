"""Flash attention over packed rows.

The backward pass writes the scores' gradient into a table. The queries' and the codes' gradients
are then sums that one program each can own, so nothing is added atomically.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr_core.kernels.gpu import positions
from asr_core.kernels.gpu.positions import add_d_position
from asr_core.kernels.gpu.tiles import (
    LOG2E,
    NEVER,
    Form,
    cells,
    dropout_factors,
    get,
    locate,
    options,
    product,
    programs,
    put,
    rows_of,
    span,
)

WIDEST_HEAD = 128


class Given(NamedTuple):
    query: Any  # with its content bias
    key: Any
    value: Any
    table: Any  # (rows, heads, LONGEST): the scores by distance, and later all scores' gradient
    queries: Any
    keys: Any
    dropout: Any


@triton.jit
def _scores(
    given: tl.tuple, query: tl.tensor, key: tl.tensor, at: tl.tuple, F: tl.constexpr
) -> tl.tensor:
    """Of the queries from i0 on and the keys from j0 on, as exponents of 2."""
    first, i0, length, j0, keys = at
    n = tl.arange(0, F.B)
    found = product(query, tl.trans(key)) * (F.D**-0.5 * LOG2E)
    if F.RELATIVE:
        found += tl.load(cells(given.table, first + i0, j0, F), (i0 + n < length)[:, None], 0.0)
    seen = (j0 + n < keys)[None, :]
    if F.CAUSAL:
        seen = seen & (n[None, :] - n[:, None] <= i0 - j0)
    return tl.where(seen, found, NEVER)


@triton.jit
def _attend(given: tl.tuple, result: tl.tuple, totals: tl.tensor, F: tl.constexpr) -> None:
    utterance, i0 = locate(tl.program_id(0), given.queries, F.B)
    first, length = span(given.queries, utterance)
    if i0 >= length:
        return
    key_first, keys = span(given.keys, utterance)
    i = i0 + tl.arange(0, F.B)
    query = get(given.query, first, i, length, F)
    top, total = tl.full([F.B], NEVER, tl.float32), tl.full([F.B], 0, tl.float32)
    mixed = tl.full([F.B, F.W], 0, tl.float32)
    end = keys
    if F.CAUSAL:
        end = tl.minimum(keys, i0 + F.B)
    for j0 in range(0, end, F.B):
        j = j0 + tl.arange(0, F.B)
        key = get(given.key, key_first, j, keys, F)
        found = _scores(given, query, key, (first, i0, length, j0, keys), F)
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
        found = _scores(given, query, key, (first, i0, length, j0, keys), F)
        row = (first + i) * F.H + tl.program_id(1)
        weights = tl.exp2(found - tl.load(totals + row, mask=i < length, other=-NEVER)[:, None])
        kept, d_weights = weights, product(above, tl.trans(value))
        if F.DROPOUT:
            factors = dropout_factors(given.dropout, first, i, length, j)
            kept, d_weights = weights * factors, d_weights * factors
        mean = tl.load(means + row, mask=i < length, other=0.0)[:, None]
        d_found = (weights * (d_weights - mean) * F.D**-0.5).to(key.dtype)
        for_value = product(tl.trans(kept.to(key.dtype)), above, for_value)
        for_key = product(tl.trans(d_found), query, for_key)
        tl.store(cells(given.table, first + i0, j0, F), d_found, (i < length)[:, None])
    put(d_key, key_first, j, keys, for_key, F)
    put(d_value, key_first, j, keys, for_value, F)


@triton.jit
def _d_queries(
    given: tl.tuple, codes: tl.tuple, d_query: tl.tuple, d_biases: tl.tensor, F: tl.constexpr
) -> None:
    """`d_biases` is (programs, 2, heads, W): each program's part of the two biases' gradients."""
    utterance, i0 = locate(tl.program_id(0), given.queries, F.B)
    first, length = span(given.queries, utterance)
    if i0 >= length:
        return
    key_first, keys = span(given.keys, utterance)
    n, total = tl.arange(0, F.B), tl.full([F.B, F.W], 0, tl.float32)
    for j0 in range(0, keys, F.B):
        d_found = tl.load(cells(given.table, first + i0, j0, F), (i0 + n < length)[:, None], 0.0)
        total = product(d_found, get(given.key, key_first, j0 + n, keys, F), total)
    if F.RELATIVE:
        part = d_biases + (tl.program_id(0) * 2 * F.H + tl.program_id(1)) * F.W + tl.arange(0, F.W)
        by_content = tl.sum(total, 0)
        total = add_d_position(total, given.table, codes, first, i0, length, F)
        tl.store(part, by_content)
        tl.store(part + F.H * F.W, tl.sum(total, 0) - by_content)
    put(d_query, first, i0 + n, length, total, F)


def forward(inputs: list[Tensor], pattern: Any) -> tuple[Tensor, Tensor]:
    query, form = inputs[0], _form(inputs, pattern)
    table = query.new_empty(len(query) if form.RELATIVE else 1, form.H, form.LONGEST)
    result = query.new_zeros(query.shape)
    totals = query.new_empty(len(query), form.H, dtype=torch.float32)
    given = _given(inputs, table, pattern, form), rows_of(result), totals
    _attend[programs(pattern.queries, form), form.H](*given, form, **options("attend", form))
    return result, totals


def backward(
    gradient: Tensor, means: Tensor, totals: Tensor, inputs: list[Tensor], pattern: Any
) -> list[Tensor]:
    query, relative, form = inputs[0], inputs[3:], _form(inputs, pattern)
    found = [each.new_zeros(each.shape) for each in inputs[:3]]
    d_query, d_key, d_value = map(rows_of, found)
    table = query.new_empty(len(query), form.H, form.LONGEST)
    given = _given(inputs, table, pattern, form)
    more = rows_of(gradient), totals, means.contiguous(), d_key, d_value
    _d_keys[programs(pattern.keys, form), form.H](given, *more, form, **options("d_keys", form))

    tiles, codes = programs(pattern.queries, form), rows_of(relative[0] if relative else query)
    d_biases = totals.new_zeros(tiles, 2, form.H, form.W) if relative else totals
    _d_queries[tiles, form.H](given, codes, d_query, d_biases, form, **options("d_queries", form))
    if relative:
        found.append(positions.codes_gradient(table, query, relative, pattern.queries, form))
        found += [d_biases[:, n, :, : form.D].sum(0).to(relative[1].dtype) for n in range(2)]
    return found


def _form(inputs: list[Tensor], pattern: Any) -> Form:
    if (size := inputs[0].size(1) // pattern.heads) > WIDEST_HEAD:
        raise NotImplementedError(f"attention has no kernel for heads wider than {WIDEST_HEAD}")
    width = max(16, triton.next_power_of_2(size))
    rows = 64 if inputs[0].element_size() == 2 else 32  # within the shared memory of any Ampere
    switches = len(inputs) > 3, pattern.causal, pattern.locality, pattern.dropout is not None
    return Form(pattern.heads, size, width, rows, pattern.longest, *switches)


def _given(inputs: list[Tensor], table: Tensor, pattern: Any, form: Form) -> Given:
    query, key, value, *relative = inputs
    if relative:
        query = positions.fill(table, query, relative, pattern.queries, form)
    layouts = pattern.queries, pattern.keys, pattern.dropout or table  # which is then not read
    return Given(rows_of(query), rows_of(key), rows_of(value), table, *layouts)
