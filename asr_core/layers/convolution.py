"""The conformer's convolution module, without BatchNorm."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.kernels.depthwise import depthwise
from asr_core.layers import packing, portable

_LONG_KERNEL = 15


class ConvolutionModule(nn.Module):
    """Pointwise, GLU, depthwise, LayerNorm if `norm`, Swish, pointwise."""

    def __init__(self, dim: int, kernel_size: int, *, norm: bool = False) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, 2 * dim)
        self.depthwise = nn.Conv1d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim)
        self.norm = nn.LayerNorm(dim) if norm else nn.Identity()
        self.project = nn.Linear(dim, dim)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        """`x` (batch, time, dim) and `padding` (batch, time) -> (batch, time, dim)."""
        x, conv = F.glu(self.expand(x)), self.depthwise
        if packed := packing.current():
            rows = packed.rows_of(x, "the convolution")
            x = depthwise(rows, conv.weight[:, 0].T, packed.frames)[None]
            x = x + cast(Tensor, conv.bias)
        else:
            x = self._convolve(x.masked_fill(padding[:, :, None], 0.0))
        return self.project(F.silu(self.norm(x)))

    def _convolve(self, x: Tensor) -> Tensor:
        conv = self.depthwise
        if x.device.type != "cpu" or portable.is_on():
            return conv(x.transpose(1, 2)).transpose(1, 2)
        if x.element_size() < 4:
            # In bf16, oneDNN's code generator never returns from a narrow layer with a long kernel.
            with torch.autocast("cpu", enabled=False):
                bias = conv.get_parameter("bias")
                return _depthwise(x.float(), conv.weight.float(), bias.float()).to(x.dtype)
        if conv.kernel_size[0] < _LONG_KERNEL:
            return _depthwise(x, conv.weight, conv.bias)
        return _LongDepthwise.apply(x, conv.weight, conv.bias)


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Seen as an image one pixel high, x is already channels-last: the CPU's fast layout.
    image, padding = x[:, None].permute(0, 3, 1, 2), (0, weight.size(-1) // 2)
    image = F.conv2d(image, weight[:, :, None], bias, padding=padding, groups=len(weight))
    return image[:, :, 0].transpose(1, 2)


class _LongDepthwise(torch.autograd.Function):
    """Both gradients as forward convolutions, which a CPU does several times as fast."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _depthwise(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        reach = weight.size(-1) // 2
        # Each channel of the whole batch is one image, and its gradient a kernel of that size.
        image = F.pad(x, (0, 0, reach, reach))[None].permute(0, 3, 1, 2)
        d_weight = F.conv2d(image, gradient.permute(2, 0, 1)[:, None], groups=len(weight))
        d_x = _depthwise(gradient.contiguous(), weight.flip(-1), None)
        return d_x, d_weight[0], gradient.sum((0, 1))
