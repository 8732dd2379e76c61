"""Subsampling's first layer, relu(patches @ weight), whose output is a model's largest tensor."""

from typing import Any

import torch
from torch import Tensor

from asr_core.kernels.plain import gradients
from asr_core.kernels.spans import takes_kernels

PATCH = 16  # the least width of a product on tensor cores


def plain_first_layer(patches: Tensor, weight: Tensor) -> Tensor:
    """Compute `first_layer` with torch's operations."""
    with torch.autocast(patches.device.type, enabled=False):
        return (patches @ weight.to(patches.dtype)).relu_()


@torch.library.custom_op("asr_core::first_layer", mutates_args=())
def first_layer(patches: Tensor, weight: Tensor) -> Tensor:
    """Return relu(`patches` @ `weight`) for (rows, PATCH) and (PATCH, channels).

    The patches get no gradient.
    """
    if takes_kernels(patches):
        from asr_core.kernels.gpu import first_layer as kernels

        return kernels.forward(patches, weight)
    return plain_first_layer(patches, weight)


@torch.library.custom_op("asr_core::first_layer_backward", mutates_args=())
def _backward(gradient: Tensor, patches: Tensor, weight: Tensor) -> Tensor:
    if takes_kernels(patches):
        from asr_core.kernels.gpu import first_layer as kernels

        return kernels.backward(gradient, patches, weight)
    return gradients(lambda weight: plain_first_layer(patches, weight), [weight], gradient)[0]


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    if inputs[0].requires_grad:
        raise NotImplementedError("the packed subsampling gives its input no gradient")
    ctx.save_for_backward(*inputs)


first_layer.register_fake(lambda patches, weight: patches.new_empty(len(patches), weight.size(1)))
_backward.register_fake(lambda gradient, patches, weight: weight.new_empty(weight.shape))
first_layer.register_autograd(
    lambda ctx, gradient: (None, _backward(gradient, *ctx.saved_tensors)),
    setup_context=_setup_context,
)
