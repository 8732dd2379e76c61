"""The transducer's recursion. A row of nodes follows from the one before by one parallel scan.

W is a power of two that holds the frames.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG_ZERO = tl.constexpr(-1e30)


@triton.jit
def _combine(
    left_blanks: tl.tensor, left_paths: tl.tensor, right_blanks: tl.tensor, right_paths: tl.tensor
) -> tl.tuple:
    """Join two stretches of a row, each given by its blanks' sum and the paths to its end."""
    carried = left_paths + right_blanks
    blanks = left_blanks + right_blanks
    paths = tl.maximum(carried, right_paths) + tl.log(1 + tl.exp(-tl.abs(carried - right_paths)))
    return blanks, paths


@triton.jit
def _load_arcs(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    arcs = tl.load(pointers, mask=mask, other=_LOG_ZERO)
    return tl.where(arcs < _LOG_ZERO, _LOG_ZERO, arcs)  # Unlike `maximum`, this keeps a NaN.


@triton.jit(do_not_specialize=["rows", "frames"])
def _walk(
    token_arcs: tl.tensor,
    blank_arcs: tl.tensor,
    final_arcs: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    frames: tl.tensor,
    W: tl.constexpr,
) -> None:
    """Compute alpha in program (utterance, 0), and beta on the mirror image in (utterance, 1)."""
    utterance = tl.program_id(0).to(tl.int64)
    back = tl.program_id(1)
    n = tl.arange(0, W)
    count = tl.load(counts + utterance)
    length = tl.load(lengths + utterance)
    is_real = n < length
    t = tl.where(back == 1, length - 1 - n, n)
    first = utterance * rows * frames
    sums += back.to(tl.int64) * tl.num_programs(0) * rows * frames
    last_blank = _load_arcs(final_arcs + first + count * frames + t, is_real)
    entering = tl.where(back == 1, last_blank, tl.where(n == 0, 0.0, _LOG_ZERO))
    for step in range(count + 1):
        offsets = first + tl.where(back == 1, count - step, step) * frames + t
        blanks = _load_arcs(blank_arcs + offsets - 1 + back, is_real & (n > 0))
        _, reached = tl.associative_scan((blanks, entering), 0, _combine)
        tl.store(
            sums + offsets, tl.where(reached < _LOG_ZERO / 2, -float("inf"), reached), mask=is_real
        )
        entering = reached + _load_arcs(
            token_arcs + offsets - back * frames, is_real & (step < count)
        )


def walk(
    token_arcs: Tensor,
    blank_arcs: Tensor,
    final_arcs: Tensor,
    counts: Tensor,
    lengths: Tensor,
    width: int,
) -> tuple[Tensor, Tensor]:
    """Return alpha and beta in float32, for the arguments of `kernels.transducer.plain_walk`.

    `width` is a power of two that holds the frames. The kernel is compiled once for each.
    """
    batch, rows, frames = token_arcs.shape
    sums = token_arcs.new_full((2, *token_arcs.shape), -torch.inf, dtype=torch.float32)
    arcs = (each.float().contiguous() for each in (token_arcs, blank_arcs, final_arcs))
    _walk[batch, 2](*arcs, counts.int(), lengths.int(), sums, rows, frames, width)
    return sums[0], sums[1]
