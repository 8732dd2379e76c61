"""Streaming, as layers see it.

A streaming model attends in chunks, and its convolutions are causal. It is trained and scored on
whole utterances under a mask. A stream runs the same model a chunk at a time, which is a mode like
the packed layout: the layers that mix frames ask for their past, and no other notices.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from asr_core.errors import Refused, require
from asr_core.layers import portable
from asr_core.layers.probing import PROBE_STEP
from asr_core.layers.subsampling import FRAME_MS, LOOKAHEAD
from asr_core.seeds import derive_seed


class Chunks(NamedTuple):
    """The limits of chunked attention.

    Attributes:
        size: The frames in a chunk. A frame sees all of its own chunk.
        left: The frames before that chunk that it also sees.
    """

    size: int
    left: int

    def attention_mask(self, time: int, device: torch.device) -> Tensor:
        """Return a (`time`, `time`) mask on `device`, true where a query may not see a key.

        Layers share it, so do not change it in place.
        """
        if portable.is_enabled():  # An exporter must see how the mask follows from the length.
            return _make_mask(self, time, device)
        return _last_mask(self, time, device)


def _make_mask(chunks: Chunks, time: int, device: torch.device) -> Tensor:
    steps = torch.arange(time, device=device)
    ahead = steps - (steps // chunks.size * chunks.size)[:, None]
    return (ahead >= chunks.size) | (ahead < -chunks.left)


# All layers ask for the same mask, which costs seven launches on a GPU.
_last_mask = lru_cache(maxsize=1)(_make_mask)


class Chunking:
    """Dynamic chunk training. A model that has one as its `chunking` can stream.

    Each update draws one chunk size or the whole utterance, and one left context. Decoding uses the
    size that `choose_chunks` was given with the longest left context, or else the whole utterance.

    Args:
        chunk_ms: The chunk sizes, each a multiple of the 40 ms of a frame.
        left_context_ms: The left contexts, likewise.
        lookahead: The feature frames that the model reads beyond a chunk's own.
    """

    def __init__(
        self, chunk_ms: Sequence[int], left_context_ms: Sequence[int], lookahead: int = LOOKAHEAD
    ) -> None:
        for key, values in (("chunk_ms", chunk_ms), ("left_context_ms", left_context_ms)):
            is_valid = len(values) > 0 and all(x > 0 and x % FRAME_MS == 0 for x in values)
            require(is_valid, f"model.{key}", list(values), f"a list of multiples of {FRAME_MS}")
        self.chunk_ms = list(chunk_ms)
        self.lookahead = lookahead
        self._left_frames = [x // FRAME_MS for x in left_context_ms]
        self.decode_chunks: Chunks | None = None
        self._seed = torch.initial_seed()  # It seeds the first weights, so it is the run's.

    def chunks(self, step: int, training: bool) -> Chunks | None:
        """Return the chunks for attention, or None for the whole utterance.

        They depend on no micro-batch, so splitting an update changes nothing.

        Args:
            step: The update's number, from which training draws them.
            training: Whether the model is in training mode.
        """
        if not training:
            return self.decode_chunks
        if step == PROBE_STEP:  # A mask takes more memory than none.
            return self.for_decoding(self.chunk_ms[0])
        left, size = divmod(derive_seed(self._seed, step, "chunks"), len(self.chunk_ms) + 1)
        if size == len(self.chunk_ms):
            return None
        return Chunks(
            self.chunk_ms[size] // FRAME_MS, self._left_frames[left % len(self._left_frames)]
        )

    def for_decoding(self, chunk_ms: int) -> Chunks:
        """Return the chunks for decoding with `chunk_ms`, or refuse a size that was not trained."""
        trained = f"one that the model was trained with: {', '.join(map(str, self.chunk_ms))}"
        require(chunk_ms in self.chunk_ms, "decode.chunk_ms", chunk_ms, trained)
        return Chunks(chunk_ms // FRAME_MS, max(self._left_frames))


def can_stream(model: nn.Module) -> bool:
    """True if `model` has a `Chunking`."""
    return isinstance(getattr(model, "chunking", None), Chunking)


def get_chunking(model: nn.Module) -> Chunking:
    """Return the `Chunking` of `model`, or refuse one that cannot stream."""
    if can_stream(model):
        return cast(Chunking, model.chunking)
    raise Refused(
        "This model cannot stream, or decode in chunks: it was trained without model.streaming."
    )


def choose_chunks(model: nn.Module, chunk_ms: int | None) -> None:
    """Make `model` decode whole recordings as a stream of `chunk_ms` would, if that is set."""
    if chunk_ms is not None:
        chunking = get_chunking(model)
        chunking.decode_chunks = chunking.for_decoding(chunk_ms)


@dataclass
class Step:
    """The caches for one chunk of a stream. The layers take theirs in the order of their calls.

    Attributes:
        chunks: The size of a chunk, and its left context for attention.
        frames_before: (batch,), the frames of all earlier chunks.
        before: The caches that the last step has left in `after`, by the kind of layer. At the
            start there are none, and the past is zeros, which attention masks.
        after: The caches for the next step.
    """

    chunks: Chunks
    frames_before: Tensor
    before: dict[str, Sequence[Tensor]] = field(default_factory=dict)
    after: dict[str, list[Tensor]] = field(default_factory=dict)

    def with_past(self, kind: str, x: Tensor, frames: int) -> Tensor:
        """Put the cached `frames` of the next layer of that `kind` before `x` (batch, time, dim).

        Returns:
            (batch, frames + time, dim), whose last `frames` are cached for the next step.
        """
        caches = self.after.setdefault(kind, [])
        if kind in self.before:
            past = self.before[kind][len(caches)]
        else:
            past = x.new_zeros(len(x), frames, x.size(2))
        joined = torch.cat([past, x], 1)
        caches.append(joined[:, x.size(1) :])
        return joined


_current = ContextVar[Step | None]("step", default=None)  # Each thread may have a stream.
current = _current.get


@contextmanager
def stepping(step: Step) -> Iterator[None]:
    """Make `step` the current one within this context."""
    token = _current.set(step)
    try:
        yield
    finally:
        _current.reset(token)
