"""Activation checkpointing, switched on only for utterances that do not fit without it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asr_core.layers import packing

_recomputing = ContextVar("recomputing", default=False)


class Recomputable(nn.Module):
    """A module whose activations the trainer may drop, and compute again in the backward pass.

    That is activation checkpointing. On the accelerated path the module is compiled, once for all
    instances of its class.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if packed := packing.current():
            return packed.region(_call, self, *args, **kwargs)
        if _recomputing.get() and torch.is_grad_enabled():
            return checkpoint(self._call_without_recomputing, *args, use_reentrant=False, **kwargs)
        return super().__call__(*args, **kwargs)

    def _call_without_recomputing(self, *args: Any, **kwargs: Any) -> Any:
        # Inner modules must behave alike in both passes, and the second is outside `recomputing`.
        with recomputing(False):
            return super().__call__(*args, **kwargs)


def recomputable(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Return `function(*args)`, whose activations the trainer may drop as a `Recomputable`'s."""
    if _recomputing.get() and torch.is_grad_enabled():
        return checkpoint(function, *args, use_reentrant=False)
    return function(*args)


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


@contextmanager
def recomputing(enabled: bool) -> Iterator[None]:
    """Set whether activation checkpointing is `enabled` within this context."""
    token = _recomputing.set(enabled)
    try:
        yield
    finally:
        _recomputing.reset(token)
