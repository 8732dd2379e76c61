"""The transducer's recursion. A row of nodes follows from the one before by one parallel scan.

W is a power of two that holds the frames.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_NEVER = tl.constexpr(-1e30)
_LEAST_WIDTH = 64


@triton.jit
def _then(through: tl.tensor, into: tl.tensor, across: tl.tensor, own: tl.tensor) -> tl.tuple:
    """Joins two stretches of a row: the blanks through each, and the paths that reach its end."""
    carried = into + across
    return through + across, tl.maximum(carried, own) + tl.log(1 + tl.exp(-tl.abs(carried - own)))


@triton.jit
def _arcs(pointers: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    found = tl.load(pointers, mask=wanted, other=_NEVER)
    return tl.where(found < _NEVER, _NEVER, found)  # a NaN stays


@triton.jit(do_not_specialize=["rows", "frames"])
def _walk(
    up: tl.tensor,
    on: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    lengths: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    frames: tl.tensor,
    W: tl.constexpr,
) -> None:
    """Program (utterance, 0) goes forwards; (utterance, 1) does so on its mirror image."""
    utterance, back, n = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, W)
    count, length = tl.load(counts + utterance), tl.load(lengths + utterance)
    real, t, first = n < length, tl.where(back == 1, length - 1 - n, n), utterance * rows * frames
    sums += back.to(tl.int64) * tl.num_programs(0) * rows * frames
    last_blank = _arcs(out + first + count * frames + t, real)
    entering = tl.where(back == 1, last_blank, tl.where(n == 0, 0.0, _NEVER))
    for step in range(count + 1):
        here = first + tl.where(back == 1, count - step, step) * frames + t
        blanks = _arcs(on + here - 1 + back, real & (n > 0))
        _, reached = tl.associative_scan((blanks, entering), 0, _then)
        tl.store(sums + here, tl.where(reached < _NEVER / 2, -float("inf"), reached), mask=real)
        entering = reached + _arcs(up + here - back * frames, real & (step < count))


def walk(
    up: Tensor, on: Tensor, out: Tensor, counts: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    batch, rows, frames = up.shape
    sums = up.new_full((2, *up.shape), -torch.inf, dtype=torch.float32)
    arcs = (each.float().contiguous() for each in (up, on, out))
    width = max(_LEAST_WIDTH, triton.next_power_of_2(frames))
    _walk[batch, 2](*arcs, counts.int(), lengths.int(), sums, rows, frames, width)
    return sums[0], sums[1]
