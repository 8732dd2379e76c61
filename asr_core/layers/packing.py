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

from asr_core.kernels.masks import KEEP_ALL, Mask, cut_for
from asr_core.kernels.spans import Spans

WINDOW = 64  # the packed frames are a multiple of this
_REGION_STEP, _SITE_STEP = 0x9E3779B1, 0x85EBCA6B
Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


class Unsupported(Exception):
    """The accelerated path cannot run this. The message completes "... is off: "."""


@dataclass
class Packing:
    """One pass through the encoder or the decoder.

    A dropout's site is its turn within its region, and a region is a call of a `Recomputable`, or
    of a dropout outside any. So all blocks share their compiled code, and no two masks are alike.
    """

    frames: Spans
    tokens: Spans  # each utterance's tokens, and one row more for the end
    longest: int  # in frames or tokens
    row_keys: Tensor  # (rows,), from the seed, the step, the utterance and the place in it
    column_keys: Tensor
    drops: Tensor  # (), 0 to turn dropout off without another graph
    compile: Compile
    regions: int = 0
    sites: int = 0
    region_keys: Tensor | None = None

    def region(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.region_keys is not None:
            return function(*args, **kwargs)
        self.regions, self.sites = self.regions + 1, 0
        self.region_keys = self.row_keys + _as_int32(self.regions * _REGION_STEP)
        try:
            return self.compile(function)(*args, **kwargs)
        finally:
            self.region_keys = None

    def mask(self, rate: float) -> Mask:
        """That of the region's next site."""
        assert self.region_keys is not None
        self.sites += 1
        cut = torch.where(self.drops > 0, cut_for(rate), KEEP_ALL).int()
        return Mask(self.region_keys + _as_int32(self.sites * _SITE_STEP), self.column_keys, cut)

    def rows_of(self, x: Tensor, layer: str) -> Tensor:
        """(1, rows, ...) -> (rows, ...)."""
        if x.shape[:2] != (1, len(self.row_keys)):
            raise Unsupported(f"{layer} is given a tensor that is not (batch, frames, ...)")
        return x[0]


_current: Packing | None = None  # not a ContextVar, which compiled code could not read


def current() -> Packing | None:
    return _current


@contextmanager
def packed(packing: Packing) -> Iterator[None]:
    global _current
    _current = packing
    try:
        yield
    finally:
        _current = None


def product_dtype(x: Tensor) -> torch.dtype:
    """What autocast would turn `x` into for a matrix product."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def _as_int32(number: int) -> int:
    return number % (1 << 32) - (1 << 31)
