"""The conformer's convolution module, without BatchNorm."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.errors import Refused
from asr_core.kernels.depthwise import depthwise
from asr_core.layers import packing, portable, streaming

_LONG_KERNEL = 15


class ConvolutionModule(nn.Module):
    """The conformer's convolution module: pointwise, GLU, depthwise, Swish and pointwise.

    Args:
        dim: The size of the input and the output.
        kernel_size: The frames that the depthwise convolution spans, an odd number.
        norm: Whether a LayerNorm follows the depthwise convolution, in place of the paper's
            BatchNorm.
        causal: Whether the kernel ends at its frame, as streaming needs, and is not centred on it.
    """

    def __init__(
        self, dim: int, kernel_size: int, *, norm: bool = False, causal: bool = False
    ) -> None:
        super().__init__()
        self.causal = causal
        self.expand = nn.Linear(dim, 2 * dim)
        self.depthwise = nn.Conv1d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim)
        self.norm = nn.LayerNorm(dim) if norm else nn.Identity()
        self.project = nn.Linear(dim, dim)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        """Map `x` (batch, time, dim) to the same shape, masked by `padding` (batch, time)."""
        x = F.glu(self.expand(x))
        conv = self.depthwise
        if packed := packing.current():
            rows = packed.as_rows(x, "the convolution")
            taps = conv.weight[:, 0].T
            if self.causal:
                taps = F.pad(taps, (0, 0, 0, len(taps) - 1))
            x = depthwise(rows, taps, packed.frames)[None] + cast(Tensor, conv.bias)
        elif self.causal:
            x = self._convolve_causally(x.masked_fill(padding[:, :, None], 0.0))
        elif streaming.current():
            raise Refused("This model cannot stream: one of its convolutions is not causal.")
        else:
            x = self._convolve(x.masked_fill(padding[:, :, None], 0.0))
        return self.project(F.silu(self.norm(x)))

    def _convolve_causally(self, x: Tensor) -> Tensor:
        """Apply the centred convolution to frames that are delayed by its reach."""
        reach = self.depthwise.kernel_size[0] // 2
        time = x.size(1)
        if step := streaming.current():
            extended = step.with_past("convolution", x, 2 * reach)
            return self._convolve(extended).narrow(1, reach, time)
        return self._convolve(F.pad(x, (0, 0, reach, 0))).narrow(1, 0, time)

    def _convolve(self, x: Tensor) -> Tensor:
        return convolve_depthwise(x, self.depthwise.weight, self.depthwise.bias)


def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve each channel of `x` (batch, time, dim) with its centred `weight` and its `bias`."""
    if x.device.type != "cpu" or portable.is_enabled():
        reach = weight.size(-1) // 2
        return F.conv1d(x.transpose(1, 2), weight, bias, 1, reach, 1, x.size(2)).transpose(1, 2)
    if x.element_size() < 4:
        # In bf16, oneDNN's code generator never returns from a narrow layer with a long kernel.
        with torch.autocast("cpu", enabled=False):
            wide_bias = None if bias is None else bias.float()
            return _depthwise(x.float(), weight.float(), wide_bias).to(x.dtype)
    if weight.size(-1) < _LONG_KERNEL:
        return _depthwise(x, weight, bias)
    return _LongDepthwise.apply(x, weight, bias)


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Seen as an image one pixel high, x is already channels-last: the CPU's fast layout.
    image = x[:, None].permute(0, 3, 1, 2)
    padding = (0, weight.size(-1) // 2)
    image = F.conv2d(image, weight[:, :, None], bias, padding=padding, groups=len(weight))
    return image[:, :, 0].transpose(1, 2)


class _LongDepthwise(torch.autograd.Function):
    """A convolution whose gradients are forward convolutions, which a CPU does far faster."""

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
