"""What the kernels share: finding a tile's utterance, and one attention head's rows and scores.

A program of attention has B rows of one head, whose D channels are held in a power of two, W.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from asr_core.kernels import masks, spans

TILE = tl.constexpr(spans.TILE)
LOG2E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(-1e30)
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(masks.FIRST_FACTOR), tl.constexpr(masks.SECOND_FACTOR)
_HEAD_STEP = tl.constexpr(masks.HEAD_STEP)
_STAGES = {"attend": 2, "d_keys": 2, "d_queries": 2, "by_distance": 2, "d_codes": 1}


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
    return tl.load(layout.tile_owner + tile), place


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
def product(left: tl.tensor, right: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    return tl.dot(left, right, onto, input_precision="ieee")  # float32 is not rounded to TF32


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
def cells(table: tl.tensor, row: tl.tensor, column: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Pointers to a tile of one head in a `table` (rows, heads, LONGEST), by query and key."""
    n = tl.arange(0, F.B)
    column = column // F.B * F.B  # as it was, but now the compiler knows that it is aligned
    corner = table + (row.to(tl.int64) * F.H + tl.program_id(1)) * F.LONGEST + column
    return corner + (n[:, None] * (F.H * F.LONGEST) + n[None, :])


@triton.jit
def skewed_cells(
    table: tl.tensor,
    first: tl.tensor,
    i0: tl.tensor,
    j0: tl.tensor,
    length: tl.tensor,
    F: tl.constexpr,
) -> tl.tuple:
    """The same with each row one key further on, so that a column has one distance; and a mask."""
    n = tl.arange(0, F.B)
    corner = table + ((first + i0).to(tl.int64) * F.H + tl.program_id(1)) * F.LONGEST + j0
    limits = tl.where(i0 + n < length, length, 0).to(tl.uint32)  # a key below 0 is then above it
    inside = (j0 + n[:, None] + n[None, :]).to(tl.uint32) < limits[:, None]
    return corner + (n[:, None] * (F.H * F.LONGEST + 1) + n[None, :]), inside


def rows_of(matrix: Tensor) -> Rows:
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return Rows(matrix, matrix.stride(0))


def programs(layout: spans.Spans, form: Form) -> int:
    return len(layout.tile_owner) * (spans.TILE // form.B)


def options(kernel: str, form: Form) -> dict[str, int]:
    return {"num_warps": 4, "num_stages": _STAGES[kernel] if form.W <= 64 else 1}
