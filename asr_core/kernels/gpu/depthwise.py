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

from asr_core.kernels.gpu.tiles import load_span, locate
from asr_core.kernels.spans import TILE, Spans

_ROWS = 16
_MAX_WIDTH = 256
_MAX_PARTS = 264


@triton.jit
def _load_rows(
    x: tl.tensor, location: tl.tuple, START: tl.constexpr, STOP: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Load the rows from START to STOP after position i0, with zeros outside the utterance."""
    first, i0, length, channels = location
    pointers = x + (first + i0).to(tl.int64) * C + channels
    rows = ()
    for n in tl.static_range(START, STOP):
        inside = (i0 + n >= 0) & (i0 + n < length) & (channels < C)
        rows += (tl.load(pointers + n * C, mask=inside, other=0.0).to(tl.float32),)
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
    first, length = load_span(spans, utterance)
    if i0 >= length:
        return
    channels = tl.program_id(1) * W + tl.arange(0, W)
    weights = ()
    rows = _load_rows(x, (first, i0, length, channels), -(K // 2), R + K // 2, C)
    for k in tl.static_range(K):
        weights += (tl.load(taps + k * C + channels, mask=channels < C, other=0.0),)
    pointers = result + (first + i0).to(tl.int64) * C + channels
    for n in tl.static_range(R):
        total = tl.zeros([W], tl.float32)
        for k in tl.static_range(K):
            total += rows[n + k] * weights[k]
        tl.store(pointers + n * C, total, mask=(i0 + n < length) & (channels < C))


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
    """Sum, in program (part, channels), the taps' gradient over one part of the stretches."""
    channels = tl.program_id(1) * W + tl.arange(0, W)
    totals = ()
    for _ in tl.static_range(K):
        totals += (tl.zeros([W], tl.float32),)
    for stretch in range(tl.program_id(0), stretches, tl.num_programs(0)):
        utterance, i0 = locate(stretch, spans, R)
        first, length = load_span(spans, utterance)
        if i0 < length:
            rows = _load_rows(x, (first, i0, length, channels), -(K // 2), R + K // 2, C)
            d_output = _load_rows(gradient, (first, i0, length, channels), 0, R, C)
            sums = ()
            for k in tl.static_range(K):
                total = totals[k]
                for n in tl.static_range(R):
                    total += rows[n + k] * d_output[n]
                sums += (total,)
            totals = sums
    for k in tl.static_range(K):
        tl.store(parts + (tl.program_id(0) * K + k) * C + channels, totals[k], mask=channels < C)


def forward(x: Tensor, taps: Tensor, spans: Spans) -> Tensor:
    """Convolve `x` (rows, channels) with `taps` (kernel, channels) within each of the `spans`."""
    result = x.new_zeros(x.shape)
    stretches, blocks = _grid(taps, spans)
    sizes = _sizes(taps)
    _convolve[stretches, blocks](x.contiguous(), taps.float().contiguous(), spans, result, *sizes)
    return result


def backward(gradient: Tensor, x: Tensor, taps: Tensor, spans: Spans) -> list[Tensor]:
    """Return the gradients of `x` and `taps` within `spans`, given the output's `gradient`."""
    gradient = gradient.contiguous()
    stretches, blocks = _grid(taps, spans)
    parts = x.new_empty(min(_MAX_PARTS, -(-stretches // 3)), *taps.shape, dtype=torch.float32)
    _d_taps[len(parts), blocks](x.contiguous(), gradient, spans, parts, stretches, *_sizes(taps))
    return [forward(gradient, taps.flip(0), spans), parts.sum(0).to(taps.dtype)]


def _sizes(taps: Tensor) -> tuple[int, int, int, int]:
    kernel, channels = taps.shape
    return channels, kernel, _ROWS, min(_MAX_WIDTH, triton.next_power_of_2(channels))


def _grid(taps: Tensor, spans: Spans) -> tuple[int, int]:
    return len(spans.tile_owner) * (TILE // _ROWS), triton.cdiv(taps.size(1), _sizes(taps)[3])
