"""The depthwise convolution's kernels.

A thread keeps its channels' K taps and a stretch of their rows in registers, so that it loads each
row about three times in place of K. A program has W of the C channels.
"""
# Triton has no lists, so tuples grow here.
# mypy: disable-error-code="assignment, var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr_core.kernels.gpu.tiles import locate, span
from asr_core.kernels.spans import TILE, Spans

_ROWS, _WIDEST, _MOST_PARTS = 16, 256, 264


@triton.jit
def _rows(
    x: tl.tensor, at: tl.tuple, START: tl.constexpr, STOP: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Those from START to STOP after place i0, with zeros outside the utterance."""
    first, i0, length, channels = at
    here, rows = x + (first + i0).to(tl.int64) * C + channels, ()
    for n in tl.static_range(START, STOP):
        inside = (i0 + n >= 0) & (i0 + n < length) & (channels < C)
        rows += (tl.load(here + n * C, mask=inside, other=0.0).to(tl.float32),)
    return rows


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    spans: tl.tuple,
    result: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
    W: tl.constexpr,
) -> None:
    utterance, i0 = locate(tl.program_id(0), spans, R)
    first, length = span(spans, utterance)
    if i0 >= length:
        return
    channels, weights = tl.program_id(1) * W + tl.arange(0, W), ()
    rows = _rows(x, (first, i0, length, channels), -(K // 2), R + K // 2, C)
    for k in tl.static_range(K):
        weights += (tl.load(taps + k * C + channels, mask=channels < C, other=0.0),)
    here = result + (first + i0).to(tl.int64) * C + channels
    for n in tl.static_range(R):
        total = tl.zeros([W], tl.float32)
        for k in tl.static_range(K):
            total += rows[n + k] * weights[k]
        tl.store(here + n * C, total, mask=(i0 + n < length) & (channels < C))


@triton.jit
def _d_taps(
    x: tl.tensor,
    gradient: tl.tensor,
    spans: tl.tuple,
    parts: tl.tensor,
    stretches: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Program (part, channels) sums over its part of all the stretches."""
    channels, totals = tl.program_id(1) * W + tl.arange(0, W), ()
    for _ in tl.static_range(K):
        totals += (tl.zeros([W], tl.float32),)
    for stretch in range(tl.program_id(0), stretches, tl.num_programs(0)):
        utterance, i0 = locate(stretch, spans, R)
        first, length = span(spans, utterance)
        if i0 < length:
            rows = _rows(x, (first, i0, length, channels), -(K // 2), R + K // 2, C)
            above, sums = _rows(gradient, (first, i0, length, channels), 0, R, C), ()
            for k in tl.static_range(K):
                total = totals[k]
                for n in tl.static_range(R):
                    total += rows[n + k] * above[n]
                sums += (total,)
            totals = sums
    for k in tl.static_range(K):
        tl.store(parts + (tl.program_id(0) * K + k) * C + channels, totals[k], mask=channels < C)


def forward(x: Tensor, taps: Tensor, spans: Spans) -> Tensor:
    result, (stretches, blocks), sizes = x.new_zeros(x.shape), _grid(taps, spans), _sizes(taps)
    _convolve[stretches, blocks](x.contiguous(), taps.float().contiguous(), spans, result, *sizes)
    return result


def backward(gradient: Tensor, x: Tensor, taps: Tensor, spans: Spans) -> list[Tensor]:
    gradient, (stretches, blocks) = gradient.contiguous(), _grid(taps, spans)
    parts = x.new_empty(min(_MOST_PARTS, -(-stretches // 3)), *taps.shape, dtype=torch.float32)
    _d_taps[len(parts), blocks](x.contiguous(), gradient, spans, parts, stretches, *_sizes(taps))
    return [forward(gradient, taps.flip(0), spans), parts.sum(0).to(taps.dtype)]


def _sizes(taps: Tensor) -> tuple[int, int, int, int]:
    kernel, channels = taps.shape
    return channels, kernel, _ROWS, min(_WIDEST, triton.next_power_of_2(channels))


def _grid(taps: Tensor, spans: Spans) -> tuple[int, int]:
    return len(spans.tile_owner) * (TILE // _ROWS), triton.cdiv(taps.size(1), _sizes(taps)[3])
