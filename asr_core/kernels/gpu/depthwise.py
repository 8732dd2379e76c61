"""The depthwise convolution's kernels. A program has R rows and W of the C channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr_core.kernels.spans import Spans

_ROWS, _WIDEST, _ROWS_PER_PART = 32, 128, 512


@triton.jit
def _reach(spans: tl.tuple, i: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The offsets from rows `i` that stay within their utterances: from the first to the second."""
    owner = tl.load(spans.owner + i, mask=i < rows, other=-1)
    place = tl.load(spans.place + i, mask=owner >= 0, other=0)
    return -place, tl.load(spans.lengths + owner, mask=owner >= 0, other=0) - place


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    spans: tl.tuple,
    result: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
    W: tl.constexpr,
) -> None:
    i, c = tl.program_id(0) * R + tl.arange(0, R), tl.program_id(1) * W + tl.arange(0, W)
    low, high = _reach(spans, i, rows)
    here, is_channel = i.to(tl.int64)[:, None] * C + c[None, :], (c < C) | (C % W == 0)
    total = tl.zeros([R, W], tl.float32)
    for k in tl.static_range(-(K // 2), K // 2 + 1):
        inside = ((low <= k) & (k < high))[:, None] & is_channel[None, :]
        tap = tl.load(taps + (k + K // 2) * C + c, mask=is_channel, other=0.0)
        total += tl.load(x + here + k * C, mask=inside, other=0.0).to(tl.float32) * tap[None, :]
    inside = (i < rows)[:, None] & is_channel[None, :]
    tl.store(result + here, total.to(result.dtype.element_ty), mask=inside)


@triton.jit
def _d_taps(
    x: tl.tensor,
    gradient: tl.tensor,
    spans: tl.tuple,
    parts: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
    PART: tl.constexpr,
    R: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Program (tap, channels, part) sums over PART rows."""
    tap, c, part = tl.program_id(0), tl.program_id(1) * W + tl.arange(0, W), tl.program_id(2)
    k, is_channel = tap - tl.num_programs(0) // 2, (c < C) | (C % W == 0)
    total = tl.zeros([R, W], tl.float32)
    for start in range(part * PART, tl.minimum(rows, (part + 1) * PART), R):
        i = start + tl.arange(0, R)
        low, high = _reach(spans, i, rows)
        here = i.to(tl.int64)[:, None] * C + c[None, :]
        inside = ((low <= k) & (k < high))[:, None] & is_channel[None, :]
        above = tl.load(gradient + here, mask=inside, other=0.0).to(tl.float32)
        total += above * tl.load(x + here + k * C, mask=inside, other=0.0).to(tl.float32)
    tl.store(parts + (part * tl.num_programs(0) + tap) * C + c, tl.sum(total, 0), mask=is_channel)


def forward(x: Tensor, taps: Tensor, spans: Spans) -> Tensor:
    result, (rows, channels) = x.new_empty(x.shape), x.shape
    width = min(_WIDEST, triton.next_power_of_2(channels))
    tensors = x.contiguous(), taps.float().contiguous(), spans, result
    grid = triton.cdiv(rows, _ROWS), triton.cdiv(channels, width)
    _convolve[grid](*tensors, rows, channels, len(taps), _ROWS, width)
    return result


def backward(gradient: Tensor, x: Tensor, taps: Tensor, spans: Spans) -> list[Tensor]:
    gradient, (rows, channels) = gradient.contiguous(), x.shape
    width = min(_WIDEST, triton.next_power_of_2(channels))
    parts = x.new_empty(triton.cdiv(rows, _ROWS_PER_PART), *taps.shape, dtype=torch.float32)
    grid = len(taps), triton.cdiv(channels, width), len(parts)
    sizes = rows, channels, _ROWS_PER_PART, _ROWS, width
    _d_taps[grid](x.contiguous(), gradient, spans, parts, *sizes)
    return [forward(gradient, taps.flip(0), spans), parts.sum(0).to(taps.dtype)]
