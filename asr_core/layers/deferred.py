"""Log-probabilities, which on packed rows are left uncomputed until something reads them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from asr_core.layers import packing

_LOG_SOFTMAX = (Tensor.log_softmax, torch.log_softmax, F.log_softmax)


class Deferred(Tensor):
    """A lazy tensor, which becomes `arrange(log_softmax(logits))` in any torch function.

    A vocabulary for each frame takes hundreds of megabytes, which `ctc_loss` can do without. It
    calls `ctc` with the frames' counts, the tokens and their counts, and gets each utterance's
    loss, or None if it must use the log-probabilities after all.
    """

    logits: Tensor
    ctc: Callable[[Tensor, Tensor, Tensor], Tensor | None] | None
    arrange: Callable[[Tensor], Tensor]

    def __new__(
        cls, logits: Tensor, shape: Sequence[int], arrange: Callable[[Tensor], Tensor]
    ) -> "Deferred":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=logits.device)
        self.logits = logits
        self.ctc = None
        self.arrange = arrange
        return self

    @cached_property
    def value(self) -> Tensor:
        """The log-probabilities, which are computed on the first access."""
        # Its first reader may want no gradient, and a later one may.
        with torch.enable_grad(), torch._C.DisableTorchFunction():
            return self.arrange(self.logits.log_softmax(-1, dtype=torch.float32))

    @property
    def is_unread(self) -> bool:
        """True until `value` is computed. After that it may have been changed in place."""
        return "value" not in vars(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Deferred, lambda x: x.value, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **options: Any) -> Any:
        raise packing.Unsupported(f"the log-probabilities go straight into native code ({call[0]})")


class Deferring(TorchFunctionMode):
    """A mode in which a float32 `log_softmax` over the last axis returns a `Deferred`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LOG_SOFTMAX and args and not isinstance(args[0], Deferred):
            x = args[0]
            options = dict(zip(("dim", "dtype"), args[1:], strict=False)) | (kwargs or {})
            is_float32 = (options.get("dtype") or x.dtype) == torch.float32
            if is_float32 and options.get("dim") in (-1, x.dim() - 1):
                return Deferred(x, x.shape, lambda rows: rows)
        return func(*args, **(kwargs or {}))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the mode for the duration of this context."""
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()
