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
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=logits.device)
        self.logits, self.ctc, self.arrange = logits, None, arrange
        return self

    @cached_property
    def value(self) -> Tensor:
        # Its first reader may want no gradient, and a later one may.
        with torch.enable_grad(), torch._C.DisableTorchFunction():
            return self.arrange(self.logits.log_softmax(-1, dtype=torch.float32))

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


class Deferring(TorchFunctionMode):
    """Within this, a `log_softmax` over the last axis that gives float32 returns a `Deferred`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LOG_SOFTMAX and args and not isinstance(x := args[0], Deferred):
            given = dict(zip(("dim", "dtype"), args[1:], strict=False)) | (kwargs or {})
            is_wide = (given.get("dtype") or x.dtype) == torch.float32
            if is_wide and given.get("dim") in (-1, x.dim() - 1):
                return Deferred(x, x.shape, lambda rows: rows)
        return func(*args, **(kwargs or {}))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()
