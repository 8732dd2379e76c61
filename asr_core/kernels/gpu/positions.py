"""The part of relative attention that goes by distance, for all keys of each query.

It passes through a table in memory, since skewing a tile in registers takes hundreds of shuffles.
Code r is that of the distance LONGEST - 1 - r.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr_core.kernels.gpu.tiles import (
    LOG2E,
    Form,
    get,
    locate,
    options,
    product,
    programs,
    put,
    rows_of,
    skewed_cells,
    span,
)
from asr_core.kernels.spans import Spans

_MOST_PARTS, _PROGRAMS_PER_PART = 32, 12


@triton.jit
def _plus(query: tl.tensor, bias: tl.tensor, F: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, F.W)
    row = tl.load(bias + tl.program_id(1) * F.D + channels, mask=channels < F.D, other=0.0)
    return (query + row[None, :]).to(query.dtype)


@triton.jit
def _by_distance(
    layout: tl.tuple,
    query: tl.tuple,
    codes: tl.tuple,
    biases: tl.tuple,
    content: tl.tuple,
    table: tl.tensor,
    F: tl.constexpr,
) -> None:
    utterance, i0 = locate(tl.program_id(0), layout, F.B)
    first, length = span(layout, utterance)
    if i0 >= length:
        return
    n = tl.arange(0, F.B)
    rows = get(query, first, i0 + n, length, F)
    put(content, first, i0 + n, length, _plus(rows, biases[0], F), F)
    position = _plus(rows, biases[1], F)
    for j0 in range(1 - F.B, length, F.B):
        band = get(codes, F.LONGEST - 1 - i0 + j0, n, F.B, F)
        found = product(position, tl.trans(band)) * (F.D**-0.5 * LOG2E)
        if F.LOCALITY != 0:
            slope = F.LOCALITY * LOG2E * tl.exp2(-tl.program_id(1).to(tl.float32))
            found -= slope * tl.abs(j0 - i0 + n).to(tl.float32)[None, :]
        pointers, inside = skewed_cells(table, first, i0, j0, length, F)
        tl.store(pointers, found.to(rows.dtype), mask=inside)


@triton.jit
def add_d_position(
    total: tl.tensor,
    table: tl.tensor,
    codes: tl.tuple,
    first: tl.tensor,
    i0: tl.tensor,
    length: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """To `total`, the gradient of the queries from i0 on, given that of the scores in `table`."""
    for j0 in range(1 - F.B, length, F.B):
        pointers, inside = skewed_cells(table, first, i0, j0, length, F)
        band = get(codes, F.LONGEST - 1 - i0 + j0, tl.arange(0, F.B), F.B, F)
        total = product(tl.load(pointers, mask=inside, other=0.0), band, total)
    return total


@triton.jit
def _d_codes(
    layout: tl.tuple,
    query: tl.tuple,
    bias: tl.tensor,
    table: tl.tensor,
    parts: tl.tuple,
    tiles: tl.tensor,
    F: tl.constexpr,
) -> None:
    """Program (r, head, part) sums B codes' gradients over its part of all the queries."""
    n = tl.arange(0, F.B)
    r0, total = F.B * tl.program_id(0), tl.full([F.B, F.W], 0, tl.float32)
    for tile in range(tl.program_id(2), tiles, tl.num_programs(2)):
        utterance, i0 = locate(tile, layout, F.B)
        first, length = span(layout, utterance)
        j0 = r0 - F.LONGEST + 1 + i0
        if (j0 + 2 * F.B - 2 >= 0) & (j0 < length) & (i0 < length):
            pointers, inside = skewed_cells(table, first, i0, j0, length, F)
            position = _plus(get(query, first, i0 + n, length, F), bias, F)
            total = product(tl.trans(tl.load(pointers, mask=inside, other=0.0)), position, total)
    put(parts, tl.program_id(2) * 2 * F.LONGEST, r0 + n, 2 * F.LONGEST, total, F)


def fill(table: Tensor, query: Tensor, relative: list[Tensor], layout: Spans, form: Form) -> Tensor:
    """Write the scores, as exponents of 2; return the queries with their content bias."""
    (codes, *biases), content = relative, query.new_empty(query.shape)
    given = layout, rows_of(query), rows_of(codes), tuple(biases), rows_of(content), table
    _by_distance[programs(layout, form), form.H](*given, form, **options("by_distance", form))
    return content


def codes_gradient(
    table: Tensor, query: Tensor, relative: list[Tensor], layout: Spans, form: Form
) -> Tensor:
    (codes, _, bias), tiles = relative, programs(layout, form)
    count = min(_MOST_PARTS, triton.cdiv(tiles, _PROGRAMS_PER_PART))
    parts = codes.new_empty(count, *codes.shape, dtype=torch.float32)
    given = layout, rows_of(query), bias, table, rows_of(parts.flatten(0, 1)), tiles
    _d_codes[len(codes) // form.B, form.H, count](*given, form, **options("d_codes", form))
    return parts.sum(0).to(codes.dtype)
