"""What the kernels share: finding a tile's utterance, and one attention head's rows and scores.

A program of attention has B rows of one head, whose D channels are held in a power of two, W. The
argument `F` of a Triton function is always its `KernelConfig`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from asr_core.kernels import masks, spans

TILE = tl.constexpr(spans.TILE)
LOG2E = tl.constexpr(1.4426950408889634)
LOG_ZERO = tl.constexpr(-1e30)
_FIRST_FACTOR = tl.constexpr(masks.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(masks.SECOND_FACTOR)
_HEAD_STEP = tl.constexpr(masks.HEAD_STEP)
_STAGES = {"attend": 2, "d_keys": 2, "d_queries": 2, "by_distance": 2, "d_codes": 1}


class Rows(NamedTuple):
    """A (rows, heads * D) matrix, as a pointer and the stride between its rows."""

    start: Any
    stride: Any


class KernelConfig(NamedTuple):
    """The constants that an attention kernel is compiled for."""

    H: Any  # heads
    D: Any  # channels of a head
    W: Any  # the power of two that holds those
    B: Any  # rows of a program
    LONGEST: Any  # the most keys of an utterance
    RELATIVE: Any
    CAUSAL: Any
    LOCALITY: Any
    DROPOUT: Any


@triton.jit
def locate(program: tl.tensor, layout: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """Return the utterance in `layout` of a `program` of `B` rows, and its first position."""
    program = tl.cast(program, tl.int32)
    tile = program // (TILE // B)
    place = tl.load(layout.tile_place + tile) + program % (TILE // B) * B
    return tl.load(layout.tile_owner + tile), place


@triton.jit
def load_span(layout: tl.tuple, utterance: tl.tensor) -> tl.tuple:
    """Return the first row and the length of an `utterance` in `layout`."""
    return tl.load(layout.first + utterance), tl.load(layout.lengths + utterance)


@triton.jit
def _tile_pointers(
    matrix: tl.tuple, first: tl.tensor, places: tl.tensor, length: tl.tensor, F: tl.constexpr
) -> tl.tuple:
    channels = tl.arange(0, F.W)[None, :]
    start = matrix.start + tl.program_id(1) * F.D + tl.cast(first, tl.int64) * matrix.stride
    inside = (places < length)[:, None]
    if F.D < F.W:
        inside = inside & (channels < F.D)
    return start + places[:, None] * matrix.stride + channels, inside


@triton.jit
def load_tile(
    matrix: tl.tuple, first: tl.tensor, places: tl.tensor, length: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """Load this head's (B, W) tile of `matrix`, with zeros beyond the utterance and the head.

    The utterance begins at row `first` and has `length` rows, of which `places` are loaded.
    """
    pointers, inside = _tile_pointers(matrix, first, places, length, F)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_tile(
    matrix: tl.tuple,
    first: tl.tensor,
    places: tl.tensor,
    length: tl.tensor,
    value: tl.tensor,
    F: tl.constexpr,
) -> None:
    """Store `value` in the tile of `matrix` that `load_tile` reads for the same arguments."""
    pointers, inside = _tile_pointers(matrix, first, places, length, F)
    tl.store(pointers, value.to(matrix.start.dtype.element_ty), mask=inside)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor = None) -> tl.tensor:
    """Return `left` @ `right`, added to `accumulator` if that is given."""
    return tl.dot(left, right, accumulator, input_precision="ieee")  # This avoids TF32.


@triton.jit
def dropout_factors(
    mask: tl.tuple, first: tl.tensor, i: tl.tensor, length: tl.tensor, j: tl.tensor
) -> tl.tensor:
    """Return `Mask.factors` of `mask` for this head, the queries `i` and the keys `j`.

    The queries' utterance begins at row `first`, and has `length` rows.
    """
    rows = tl.load(mask.rows + first + i, mask=i < length, other=0) + tl.program_id(1) * _HEAD_STEP
    hashes = (rows[:, None] ^ tl.load(mask.columns + j)[None, :]) * _FIRST_FACTOR
    hashes = (hashes ^ ((hashes >> 15) & 0x1FFFF)) * _SECOND_FACTOR
    threshold = tl.load(mask.threshold)
    return tl.where(hashes >= threshold, 1 / (0.5 - threshold.to(tl.float32) * 2.0**-32), 0.0)


@triton.jit
def cells(table: tl.tensor, row: tl.tensor, column: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Return pointers to this head's tile at `row` and `column` of a `table` of scores.

    The table is (rows, heads, LONGEST), by query and key.
    """
    n = tl.arange(0, F.B)
    column = column // F.B * F.B  # This only tells the compiler that it is aligned.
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
    """Return pointers into `table` in which each column has one distance, and their mask.

    The tile begins at query `i0` and key `j0`, and each row is one key further on than the last.
    The utterance begins at row `first`, and has `length` rows.
    """
    n = tl.arange(0, F.B)
    corner = table + ((first + i0).to(tl.int64) * F.H + tl.program_id(1)) * F.LONGEST + j0
    # As an unsigned number, a key below 0 is above the limit.
    limits = tl.where(i0 + n < length, length, 0).to(tl.uint32)
    inside = (j0 + n[:, None] + n[None, :]).to(tl.uint32) < limits[:, None]
    return corner + (n[:, None] * (F.H * F.LONGEST + 1) + n[None, :]), inside


def as_rows(matrix: Tensor) -> Rows:
    """Describe `matrix` for a kernel, after copying it if its rows are not contiguous."""
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return Rows(matrix, matrix.stride(0))


def count_programs(layout: spans.Spans, config: KernelConfig) -> int:
    """Return the number of programs that cover `layout`, with `config.B` rows each."""
    return len(layout.tile_owner) * (spans.TILE // config.B)


def launch_options(kernel: str, config: KernelConfig) -> dict[str, int]:
    """Return Triton's launch options for the `kernel` of that name under `config`."""
    return {"num_warps": 4, "num_stages": _STAGES[kernel] if config.W <= 64 else 1}
