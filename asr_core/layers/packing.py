"""The packed layout, as layers see it: a micro-batch's utterances end to end, as a batch of one.

It is a mode, like `train` and `eval`, so that a model is written once. Layers that mix frames ask
for the `current` packing. All others, a recipe's own too, just see one long utterance.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from asr_core.kernels.masks import KEEP_ALL, Mask, threshold_for
from asr_core.kernels.spans import Spans

WINDOW = 64  # The packed frames are a multiple of this.
_REGION_STEP = 0x9E3779B1
_SITE_STEP = 0x85EBCA6B
Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


class Unsupported(Exception):
    """The accelerated path cannot run this. The message completes "... is off: "."""


@dataclass
class Packing:
    """The state of one packed pass through the encoder or the decoder.

    A region is the unit of compilation: a call of a `Recomputable`, or of a dropout outside any. A
    dropout's mask depends on the number of its region, and on its site, which is its turn within
    that. So all blocks share their compiled code, and no two masks are alike.
    """

    frames: Spans
    tokens: Spans  # each utterance's tokens, and one row more for the end
    longest: int  # the limit on an utterance's frames or tokens
    row_keys: Tensor  # (rows,), from the seed, the step, the utterance and the place in it
    column_keys: Tensor
    dropout_enabled: Tensor  # (), 0 to turn dropout off without another graph
    compile: Compile
    regions: int = 0
    sites: int = 0
    region_keys: Tensor | None = None

    def region(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` as a new compiled region, or directly if a region is already running."""
        if self.region_keys is not None:
            return function(*args, **kwargs)
        self.regions = self.regions + 1
        self.sites = 0
        self.region_keys = self.row_keys + _as_int32(self.regions * _REGION_STEP)
        try:
            return self.compile(function)(*args, **kwargs)
        finally:
            self.region_keys = None

    def mask(self, rate: float) -> Mask:
        """Return the mask, with the dropout `rate`, for the region's next site."""
        assert self.region_keys is not None
        self.sites += 1
        threshold = torch.where(self.dropout_enabled > 0, threshold_for(rate), KEEP_ALL).int()
        return Mask(
            self.region_keys + _as_int32(self.sites * _SITE_STEP), self.column_keys, threshold
        )

    def as_rows(self, x: Tensor, layer: str) -> Tensor:
        """Turn `x` (1, rows, ...) into (rows, ...), or refuse another shape, naming `layer`."""
        if x.shape[:2] != (1, len(self.row_keys)):
            raise Unsupported(f"{layer} is given a tensor that is not (batch, frames, ...)")
        return x[0]


_current: Packing | None = None  # Compiled code could not read a ContextVar.


def current() -> Packing | None:
    """Return the packing of the pass that is running, or None on the plain path."""
    return _current


@contextmanager
def packed(packing: Packing) -> Iterator[None]:
    """Make `packing` the current one within this context."""
    global _current
    _current = packing
    try:
        yield
    finally:
        _current = None


def product_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that autocast would give `x` for a matrix product."""
    device_type = x.device.type
    return (
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
    )


def _as_int32(number: int) -> int:
    return number % (1 << 32) - (1 << 31)
