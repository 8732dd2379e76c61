"""The gradient of a plain function, for use inside an operator, where autograd is switched off."""

import typing
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Tensors = typing.List[Tensor]  # noqa: UP006 (torch 2.6 cannot read `list` in a custom op)

# The dispatcher's state outside any operator.
_OUTSIDE = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor
) -> list[Tensor]:
    with torch._C._ForceDispatchKeyGuard(*_OUTSIDE), torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        found = torch.autograd.grad(function(*leaves), leaves, gradient, materialize_grads=True)
    return [each.clone(memory_format=torch.contiguous_format) for each in found]
