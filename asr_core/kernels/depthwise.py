"""The depthwise convolution over packed rows, which stops at each utterance's edges."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.kernels.plain import gradients
from asr_core.kernels.spans import Spans, takes_kernels


def depthwise(x: Tensor, taps: Tensor, spans: Spans) -> Tensor:
    """Convolve `x` (rows, channels) with `taps` (kernel, channels) within each of the `spans`.

    The result has the shape of `x`, and zeros outside the utterances.
    """
    return _forward(x, taps, list(spans))


def plain_depthwise(x: Tensor, taps: Tensor, spans: Spans) -> Tensor:
    """Compute `depthwise` in one convolution, with zeros of its reach between the utterances."""
    reach = len(taps) // 2
    (rows,) = (spans.owner >= 0).nonzero(as_tuple=True)
    spaced_rows = rows + reach * spans.owner[rows]
    line = taps.new_zeros(int(spaced_rows[-1]) + 1, x.size(1)).index_copy(
        0, spaced_rows, x[rows].to(taps)
    )
    # As an image one pixel high it is channels-last, which is a CPU's fast layout.
    image = line[None, None].permute(0, 3, 1, 2)
    weight = taps.T[:, None, None]
    with torch.autocast(x.device.type, enabled=False):
        line = F.conv2d(image, weight, padding=(0, reach), groups=x.size(1))[0, :, 0].T
    return x.new_zeros(x.shape).index_copy(0, rows, line[spaced_rows].to(x))


@torch.library.custom_op("asr_core::depthwise", mutates_args=())
def _forward(x: Tensor, taps: Tensor, spans: list[Tensor]) -> Tensor:
    if takes_kernels(x):
        from asr_core.kernels.gpu import depthwise as kernels

        return kernels.forward(x, taps, Spans(*spans))
    return plain_depthwise(x, taps, Spans(*spans))


@torch.library.custom_op("asr_core::depthwise_backward", mutates_args=())
def _backward(gradient: Tensor, x: Tensor, taps: Tensor, spans: list[Tensor]) -> list[Tensor]:
    if takes_kernels(x):
        from asr_core.kernels.gpu import depthwise as kernels

        return kernels.backward(gradient, x, taps, Spans(*spans))
    return gradients(lambda x, taps: plain_depthwise(x, taps, Spans(*spans)), [x, taps], gradient)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], *inputs[2])


def _autograd_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, taps, *spans = ctx.saved_tensors
    return *_backward(gradient, x, taps, spans), [None] * len(spans)


_forward.register_fake(lambda x, taps, spans: x.new_empty(x.shape))
_backward.register_fake(
    lambda _, x, taps, spans: [each.new_empty(each.shape) for each in (x, taps)]
)
_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
