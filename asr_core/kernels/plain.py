"""The gradient of a plain function, for use inside an operator, where autograd is switched off."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# This is the dispatcher's state outside any operator, where autograd is on.
_INCLUDED_KEYS = torch._C._dispatch_tls_local_include_set()
_EXCLUDED_KEYS = torch._C._dispatch_tls_local_exclude_set()


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor
) -> list[Tensor]:
    """Run `function` on `inputs` again, and return their gradients for its output's `gradient`."""
    with torch._C._ForceDispatchKeyGuard(_INCLUDED_KEYS, _EXCLUDED_KEYS), torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        d_inputs = torch.autograd.grad(function(*leaves), leaves, gradient, materialize_grads=True)
    return [each.clone(memory_format=torch.contiguous_format) for each in d_inputs]
