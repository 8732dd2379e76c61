"""Streaming, as layers see it.

A streaming model attends in chunks, and its convolutions are causal. It is trained and scored on
whole utterances under a mask. A stream runs the same model a chunk at a time, which is a mode like
the packed layout: the layers that mix frames ask for their past, and no other notices.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from asr_core.errors import Refused, require
from asr_core.layers import packing
from asr_core.layers.probing import PROBE_STEP
from asr_core.layers.subsampling import FRAME_MS
from asr_core.seeds import derive_seed


class Chunks(NamedTuple):
    """A frame sees its own chunk of `size` frames, and the `left` frames before that."""

    size: int
    left: int

    def unseen(self, time: int, device: torch.device) -> Tensor:
        """(queries, keys), True where attention may not look."""
        steps = torch.arange(time, device=device)
        ahead = steps - (steps // self.size * self.size)[:, None]
        return (ahead >= self.size) | (ahead < -self.left)


class Chunking:
    """A model that has one as its `chunking` can stream. It says which `Chunks` hold just now.

    Each update draws one of `chunk_ms` or the whole utterance, and one of `left_context_ms`.
    Decoding has what `choose_chunks` was given, with the longest left context; or else the whole.
    """

    def __init__(self, chunk_ms: Sequence[int], left_context_ms: Sequence[int]) -> None:
        for key, given in (("chunk_ms", chunk_ms), ("left_context_ms", left_context_ms)):
            is_whole = len(given) > 0 and all(x > 0 and x % FRAME_MS == 0 for x in given)
            require(is_whole, f"model.{key}", list(given), f"a list of multiples of {FRAME_MS}")
        self.chunk_ms, self._lefts = list(chunk_ms), [x // FRAME_MS for x in left_context_ms]
        self.chosen: Chunks | None = None
        self._seed = torch.initial_seed()  # that of the model's first weights, so of the run

    def chunks(self, step: int, training: bool) -> Chunks | None:
        """It depends on no micro-batch, so splitting an update changes nothing."""
        if packing.current():
            raise packing.Unsupported("its attention kernels have no mask for model.streaming")
        if not training:
            return self.chosen
        if step == PROBE_STEP:  # a mask takes the more memory
            return self.of(self.chunk_ms[0])
        left, size = divmod(derive_seed(self._seed, step, "chunks"), len(self.chunk_ms) + 1)
        if size == len(self.chunk_ms):
            return None
        return Chunks(self.chunk_ms[size] // FRAME_MS, self._lefts[left % len(self._lefts)])

    def of(self, chunk_ms: int) -> Chunks:
        trained = f"one that the model was trained with: {', '.join(map(str, self.chunk_ms))}"
        require(chunk_ms in self.chunk_ms, "decode.chunk_ms", chunk_ms, trained)
        return Chunks(chunk_ms // FRAME_MS, max(self._lefts))


def can_stream(model: nn.Module) -> bool:
    return isinstance(getattr(model, "chunking", None), Chunking)


def chunking_of(model: nn.Module) -> Chunking:
    if can_stream(model):
        return cast(Chunking, model.chunking)
    raise Refused(
        "This model cannot stream, or decode in chunks: it was trained without model.streaming."
    )


def choose_chunks(model: nn.Module, chunk_ms: int | None) -> None:
    """From now on it decodes whole recordings as a stream with such chunks would."""
    if chunk_ms is not None:
        chunking = chunking_of(model)
        chunking.chosen = chunking.of(chunk_ms)


@dataclass
class Step:
    """One chunk's way through the model. The layers take their past in the order of their calls.

    `before` is what the last step has left in `after`. It is empty at the start, where the past is
    zeros, which attention does not look at.
    """

    left: int
    frames_before: Tensor  # (batch,)
    before: dict[str, Sequence[Tensor]] = field(default_factory=dict)
    after: dict[str, list[Tensor]] = field(default_factory=dict)

    def with_past(self, kind: str, x: Tensor, frames: int) -> Tensor:
        """(batch, time, dim) -> (batch, frames + time, dim)."""
        kept = self.after.setdefault(kind, [])
        if kind in self.before:
            past = self.before[kind][len(kept)]
        else:
            past = x.new_zeros(len(x), frames, x.size(2))
        joined = torch.cat([past, x], 1)
        kept.append(joined[:, x.size(1) :])
        return joined


_current = ContextVar[Step | None]("step", default=None)  # each thread may have a stream
current = _current.get


@contextmanager
def stepping(step: Step) -> Iterator[None]:
    token = _current.set(step)
    try:
        yield
    finally:
        _current.reset(token)
