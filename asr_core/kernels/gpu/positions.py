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
    KernelConfig,
    as_rows,
    count_programs,
    dot,
    launch_options,
    load_span,
    load_tile,
    locate,
    skewed_cells,
    store_tile,
)
from asr_core.kernels.spans import Spans

_MAX_PARTS = 32
_PROGRAMS_PER_PART = 12


@triton.jit
def _add_bias(query: tl.tensor, bias: tl.tensor, F: tl.constexpr) -> tl.tensor:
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
    first, length = load_span(layout, utterance)
    if i0 >= length:
        return
    n = tl.arange(0, F.B)
    rows = load_tile(query, first, i0 + n, length, F)
    store_tile(content, first, i0 + n, length, _add_bias(rows, biases[0], F), F)
    position = _add_bias(rows, biases[1], F)
    for j0 in range(1 - F.B, length, F.B):
        band = load_tile(codes, F.LONGEST - 1 - i0 + j0, n, F.B, F)
        scores = dot(position, tl.trans(band)) * (F.D**-0.5 * LOG2E)
        if F.LOCALITY != 0:
            slope = F.LOCALITY * LOG2E * tl.exp2(-tl.program_id(1).to(tl.float32))
            scores -= slope * tl.abs(j0 - i0 + n).to(tl.float32)[None, :]
        pointers, inside = skewed_cells(table, first, i0, j0, length, F)
        tl.store(pointers, scores.to(rows.dtype), mask=inside)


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
    """Add to `total` the gradient that the queries from `i0` on get through the `codes`.

    `table` has the gradient of the scores. The utterance begins at row `first`, and has `length`
    rows.
    """
    for j0 in range(1 - F.B, length, F.B):
        pointers, inside = skewed_cells(table, first, i0, j0, length, F)
        band = load_tile(codes, F.LONGEST - 1 - i0 + j0, tl.arange(0, F.B), F.B, F)
        total = dot(tl.load(pointers, mask=inside, other=0.0), band, total)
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
    """Sum, in program (r, head, part), the gradients of B codes over one part of the queries."""
    n = tl.arange(0, F.B)
    r0 = F.B * tl.program_id(0)
    total = tl.full([F.B, F.W], 0, tl.float32)
    for tile in range(tl.program_id(2), tiles, tl.num_programs(2)):
        utterance, i0 = locate(tile, layout, F.B)
        first, length = load_span(layout, utterance)
        j0 = r0 - F.LONGEST + 1 + i0
        if (j0 + 2 * F.B - 2 >= 0) & (j0 < length) & (i0 < length):
            pointers, inside = skewed_cells(table, first, i0, j0, length, F)
            position = _add_bias(load_tile(query, first, i0 + n, length, F), bias, F)
            total = dot(tl.trans(tl.load(pointers, mask=inside, other=0.0)), position, total)
    store_tile(parts, tl.program_id(2) * 2 * F.LONGEST, r0 + n, 2 * F.LONGEST, total, F)


def write_scores(
    table: Tensor, query: Tensor, relative: list[Tensor], layout: Spans, config: KernelConfig
) -> Tensor:
    """Write the positional scores into `table`, and return the queries plus their content bias.

    Args:
        table: (rows, heads, LONGEST), which gets the scores as exponents of 2.
        query: (rows, dim).
        relative: The position codes, the content bias and the position bias.
        layout: The utterances.
        config: The kernels' constants.
    """
    codes, *biases = relative
    content = query.new_empty(query.shape)
    arguments = layout, as_rows(query), as_rows(codes), tuple(biases), as_rows(content), table
    _by_distance[count_programs(layout, config), config.H](
        *arguments, config, **launch_options("by_distance", config)
    )
    return content


def codes_gradient(
    table: Tensor, query: Tensor, relative: list[Tensor], layout: Spans, config: KernelConfig
) -> Tensor:
    """Return the gradient of the position codes, given that of the scores in `table`.

    The arguments `query`, `relative`, `layout` and `config` are as for `write_scores`.
    """
    codes, _, bias = relative
    tiles = count_programs(layout, config)
    count = min(_MAX_PARTS, triton.cdiv(tiles, _PROGRAMS_PER_PART))
    parts = codes.new_empty(count, *codes.shape, dtype=torch.float32)
    arguments = layout, as_rows(query), bias, table, as_rows(parts.flatten(0, 1)), tiles
    _d_codes[len(codes) // config.B, config.H, count](
        *arguments, config, **launch_options("d_codes", config)
    )
    return parts.sum(0).to(codes.dtype)
