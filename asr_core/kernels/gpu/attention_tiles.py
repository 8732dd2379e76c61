"""What attention's kernels share: one head's rows in tiles, and the scores of two tiles.

A program works on B rows of one head. A head has D channels, held in the next power of two, W.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from asr_core.kernels import masks, spans

TILE = tl.constexpr(spans.TILE)
LOG2E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(-1e30)
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(masks.FIRST_FACTOR), tl.constexpr(masks.SECOND_FACTOR)
_HEAD_STEP = tl.constexpr(masks.HEAD_STEP)


class Rows(NamedTuple):
    """A (rows, heads * D) matrix."""

    start: Any
    stride: Any


class Form(NamedTuple):
    """What a kernel is compiled for."""

    H: Any
    D: Any
    W: Any
    B: Any
    LONGEST: Any
    RELATIVE: Any
    CAUSAL: Any
    LOCALITY: Any
    DROPOUT: Any


@triton.jit
def locate(program: tl.tensor, layout: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """The utterance of a program's rows, and the place of the first of them."""
    program = tl.cast(program, tl.int32)
    tile = program // (TILE // B)
    place = tl.load(layout.tile_place + tile) + program % (TILE // B) * B
    return tl.load(layout.tile_owner + tile), tl.multiple_of(place, B)


@triton.jit
def span(layout: tl.tuple, utterance: tl.tensor) -> tl.tuple:
    return tl.load(layout.first + utterance), tl.load(layout.lengths + utterance)


@triton.jit
def _where(
    matrix: tl.tuple, first: tl.tensor, places: tl.tensor, length: tl.tensor, F: tl.constexpr
) -> tl.tuple:
    channels = tl.arange(0, F.W)[None, :]
    start = matrix.start + tl.program_id(1) * F.D + tl.cast(first, tl.int64) * matrix.stride
    inside = (places < length)[:, None]
    if F.D < F.W:
        inside = inside & (channels < F.D)
    return start + places[:, None] * matrix.stride + channels, inside


@triton.jit
def get(
    matrix: tl.tuple, first: tl.tensor, places: tl.tensor, length: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    pointers, inside = _where(matrix, first, places, length, F)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def put(
    matrix: tl.tuple,
    first: tl.tensor,
    places: tl.tensor,
    length: tl.tensor,
    value: tl.tensor,
    F: tl.constexpr,
) -> None:
    pointers, inside = _where(matrix, first, places, length, F)
    tl.store(pointers, value.to(matrix.start.dtype.element_ty), mask=inside)


@triton.jit
def biased(query: tl.tensor, bias: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.RELATIVE:
        channels = tl.arange(0, F.W)
        row = tl.load(bias + tl.program_id(1) * F.D + channels, mask=channels < F.D, other=0.0)
        query = query + row.to(query.dtype)[None, :]
    return query


@triton.jit
def product(left: tl.tensor, right: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    return tl.dot(left, right, onto, input_precision="ieee")  # float32 is not rounded to TF32


@triton.jit
def scores(
    content: tl.tensor,
    position: tl.tensor,
    key: tl.tensor,
    codes: tl.tuple,
    i0: tl.tensor,
    j0: tl.tensor,
    keys: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """Of the queries from i0 on and the keys from j0 on, as exponents of 2."""
    n = tl.arange(0, F.B)
    ahead = n[None, :] - n[:, None]
    found = product(content, tl.trans(key))
    if F.RELATIVE:  # code r is for the distance LONGEST - 1 - r, and two tiles span 2 B - 1 of them
        band = get(codes, F.LONGEST - F.B - i0 + j0, tl.arange(0, 2 * F.B), 2 * F.B, F)
        by_distance = product(position, tl.trans(band)).to(key.dtype)
        found += tl.gather(by_distance, ahead + (F.B - 1), 1).to(tl.float32)
    found *= F.D**-0.5 * LOG2E
    if F.LOCALITY != 0:
        slope = F.LOCALITY * LOG2E * tl.exp2(-tl.program_id(1).to(tl.float32))
        found -= slope * tl.abs(ahead + (j0 - i0)).to(tl.float32)
    seen = (j0 + n < keys)[None, :]
    if F.CAUSAL:
        seen = seen & (ahead <= i0 - j0)
    return tl.where(seen, found, NEVER)


@triton.jit
def dropout_factors(
    mask: tl.tuple, first: tl.tensor, i: tl.tensor, length: tl.tensor, j: tl.tensor
) -> tl.tensor:
    """As `Mask.factors`."""
    rows = tl.load(mask.rows + first + i, mask=i < length, other=0) + tl.program_id(1) * _HEAD_STEP
    hashes = (rows[:, None] ^ tl.load(mask.columns + j)[None, :]) * _FIRST_FACTOR
    hashes = (hashes ^ ((hashes >> 15) & 0x1FFFF)) * _SECOND_FACTOR
    cut = tl.load(mask.cut)
    return tl.where(hashes >= cut, 1 / (0.5 - cut.to(tl.float32) * 2.0**-32), 0.0)


@triton.jit
def score_rows(d_scores: tl.tensor, first: tl.tensor, i: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Pointers (B, 1) into the scores' gradient, which is (rows, heads, LONGEST)."""
    start = d_scores + (first.to(tl.int64) * F.H + tl.program_id(1)) * F.LONGEST
    return start + i.to(tl.int64)[:, None] * (F.H * F.LONGEST)
