"""The depthwise convolution over packed rows, which stops at each utterance's edges."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.kernels.plain import Tensors, gradients
from asr_core.kernels.spans import Spans, takes_kernels


def depthwise(x: Tensor, taps: Tensor, spans: Spans) -> Tensor:
    """`x` (rows, channels) and `taps` (kernel, channels) -> as x, and 0 outside the utterances."""
    return _forward(x, taps, list(spans))


def plain_depthwise(x: Tensor, taps: Tensor, spans: Spans) -> Tensor:
    """The utterances are moved apart by the kernel's reach, so one convolution serves all."""
    reach, (rows,) = len(taps) // 2, (spans.owner >= 0).nonzero(as_tuple=True)
    apart = rows + reach * spans.owner[rows]
    line = taps.new_zeros(int(apart[-1]) + 1, x.size(1)).index_copy(0, apart, x[rows].to(taps))
    # As an image one pixel high it is channels-last, which is a CPU's fast layout.
    image, weight = line[None, None].permute(0, 3, 1, 2), taps.T[:, None, None]
    with torch.autocast(x.device.type, enabled=False):
        line = F.conv2d(image, weight, padding=(0, reach), groups=x.size(1))[0, :, 0].T
    return x.new_zeros(x.shape).index_copy(0, rows, line[apart].to(x))


@torch.library.custom_op("asr_core::depthwise", mutates_args=())
def _forward(x: Tensor, taps: Tensor, spans: Tensors) -> Tensor:
    if takes_kernels(x):
        from asr_core.kernels.gpu import depthwise as kernels

        return kernels.forward(x, taps, Spans(*spans))
    return plain_depthwise(x, taps, Spans(*spans))


@torch.library.custom_op("asr_core::depthwise_backward", mutates_args=())
def _backward(gradient: Tensor, x: Tensor, taps: Tensor, spans: Tensors) -> Tensors:
    if takes_kernels(x):
        from asr_core.kernels.gpu import depthwise as kernels

        return kernels.backward(gradient, x, taps, Spans(*spans))
    return gradients(lambda x, taps: plain_depthwise(x, taps, Spans(*spans)), [x, taps], gradient)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], *inputs[2])


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, taps, *spans = ctx.saved_tensors
    return *_backward(gradient, x, taps, spans), [None] * len(spans)


_forward.register_fake(lambda x, taps, spans: x.new_empty(x.shape))
_backward.register_fake(
    lambda _, x, taps, spans: [each.new_empty(each.shape) for each in (x, taps)]
)
_forward.register_autograd(_differentiate, setup_context=_keep)
