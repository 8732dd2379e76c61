"""The first layer's kernels. The backward one recomputes which outputs were positive."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = tl.constexpr(64)
_MAX_WIDTH = 128
_MAX_PARTS = 264


@triton.jit
def _layer(
    patches: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    P: tl.constexpr,
    C: tl.constexpr,
    W: tl.constexpr,
) -> None:
    i = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    c = (tl.program_id(1) * W + tl.arange(0, W))[None, :]
    t = tl.arange(0, P)
    x = tl.load(patches + i * P + t[None, :], mask=i < rows, other=0.0)
    w = tl.load(weight + t[:, None] * C + c, mask=c < C, other=0.0).to(x.dtype)
    y = tl.dot(x, w, input_precision="ieee")
    y = tl.where(y < 0, 0.0, y)  # `maximum` would lose a NaN.
    tl.store(result + i * C + c, y.to(x.dtype), mask=(i < rows) & (c < C))


@triton.jit
def _d_weight(
    patches: tl.tensor,
    weight: tl.tensor,
    gradient: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    P: tl.constexpr,
    C: tl.constexpr,
    W: tl.constexpr,
) -> None:
    part = tl.program_id(0)
    c = tl.program_id(1) * W + tl.arange(0, W)
    t = tl.arange(0, P)
    w = tl.load(weight + t[:, None] * C + c[None, :], mask=c[None, :] < C, other=0.0)
    w = w.to(patches.dtype.element_ty)
    total = tl.zeros([W, P], tl.float32)
    for start in range(part * _ROWS, rows, tl.num_programs(0) * _ROWS):
        i = (start + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
        x = tl.load(patches + i * P + t[None, :], mask=i < rows, other=0.0)
        inside = (i < rows) & (c[None, :] < C)
        d_output = tl.load(gradient + i * C + c[None, :], mask=inside, other=0.0)
        d_output = tl.where(tl.dot(x, w, input_precision="ieee") > 0, d_output, 0.0).to(x.dtype)
        total = tl.dot(tl.trans(d_output), x, total, input_precision="ieee")
    tl.store(parts + (part * P + t)[None, :] * C + c[:, None], total, mask=c[:, None] < C)


def forward(patches: Tensor, weight: Tensor) -> Tensor:
    """Return relu(`patches` @ `weight`), in the dtype of the patches."""
    rows = len(patches)
    channels = weight.size(1)
    width = _width(weight)
    result = patches.new_empty(rows, channels)
    grid = triton.cdiv(rows, _ROWS.value), triton.cdiv(channels, width)
    _layer[grid](patches.contiguous(), weight.contiguous(), result, rows, *weight.shape, width)
    return result


def backward(gradient: Tensor, patches: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient of `weight`, given the `patches` and the output's `gradient`."""
    rows = len(patches)
    channels = weight.size(1)
    width = _width(weight)
    count = min(_MAX_PARTS, triton.cdiv(rows, _ROWS.value))
    parts = weight.new_empty(count, *weight.shape, dtype=torch.float32)
    tensors = patches.contiguous(), weight.contiguous(), gradient.contiguous(), parts
    options = {"num_stages": 3 if patches.element_size() == 2 else 1}
    _d_weight[count, triton.cdiv(channels, width)](*tensors, rows, *weight.shape, width, **options)
    return parts.sum(0).to(weight.dtype)


def _width(weight: Tensor) -> int:
    return max(16, min(_MAX_WIDTH, triton.next_power_of_2(weight.size(1))))
