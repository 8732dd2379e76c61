"""Log-probabilities, which on packed rows are left uncomputed until something reads them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from asr_core.layers import packing


def log_softmax(logits: Tensor) -> Tensor:
    """Over the last axis, in float32 at least."""
    if packing.current() is None or torch.compiler.is_compiling():
        return _log_softmax(logits)
    return Deferred(logits, logits.shape, lambda x: x)


class Deferred(Tensor):
    """Stands for `arrange(log_softmax(logits))`, and turns into that in any torch function.

    A vocabulary for each frame is hundreds of megabytes, which `ctc_loss` can do without: it gives
    `ctc` the frames' counts, the tokens and their counts, and gets each utterance's loss or None.
    """

    logits: Tensor
    ctc: Callable[[Tensor, Tensor, Tensor], Tensor | None] | None
    arrange: Callable[[Tensor], Tensor]

    def __new__(
        cls, logits: Tensor, shape: Sequence[int], arrange: Callable[[Tensor], Tensor]
    ) -> "Deferred":
        dtype = torch.promote_types(logits.dtype, torch.float32)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=logits.device)
        self.logits, self.ctc, self.arrange = logits, None, arrange
        return self

    @cached_property
    def value(self) -> Tensor:
        with torch.enable_grad():  # its first reader may want no gradient, and a later one may
            return self.arrange(_log_softmax(self.logits))

    @property
    def is_unread(self) -> bool:
        """Once it has been read, it may have been changed in place."""
        return "value" not in vars(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Deferred, lambda x: x.value, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **options: Any) -> Any:
        raise packing.Unsupported(f"the log-probabilities go straight into native code ({call[0]})")


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
