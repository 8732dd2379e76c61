"""Loaded utterances, and padded batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr_core.data.load.deferred import DeferredFeatures, stack_deferred
from asr_core.data.manifest import UtteranceInfo
from asr_core.layers.probing import PROBE_STEP
from asr_core.tokenizer import count_repeats


class FrameCounter(Protocol):
    """The members of `SpeechModel` that tell whether it can train on an utterance."""

    max_seconds: float | None
    max_tokens: int | None

    def output_lengths(self, lengths: Tensor) -> Tensor:
        """Return the numbers of encoder frames that features of these `lengths` give."""

    def frames_needed(self, token_lengths: Tensor, repeats: Tensor) -> Tensor:
        """Return the fewest frames for transcripts of `token_lengths` with so many `repeats`."""


class TimedTokens(NamedTuple):
    """The `tokens` of an utterance that lasts from `start` to `end`, in seconds."""

    start: float
    end: float
    tokens: list[int]


class Timeline(NamedTuple):
    """What is said in a window of joined utterances, and before it."""

    segments: list[TimedTokens]
    cut_off: float | None  # the start of an utterance that goes on beyond the window
    earlier: list[TimedTokens]  # with times from the start of the first


@dataclass(frozen=True)
class Example:
    """An utterance that has been read and augmented."""

    id: str
    features: NDArray[np.float32]  # (time, bins)
    tokens: list[int]
    recovered_from: str | None = None  # an I/O error that went away
    seconds: float = 0.0
    info: UtteranceInfo = field(default_factory=lambda: UtteranceInfo("", None, None, {}))
    deferred: DeferredFeatures | None = None  # If it is given, `features` holds samples.
    timeline: Timeline | None = None  # If it is given, this is a window of joined utterances.


@dataclass(frozen=True)
class Batch:
    """A micro-batch. Lengths stay on the CPU, so reading them never waits for a GPU.

    Args:
        ids: The utterances' ids.
        features: (batch, time, bins), padded with zeros.
        feature_lengths: (batch,), in frames.
        tokens: (batch, length), padded with blanks. Without a tokenizer the length is 0.
        token_lengths: (batch,).
        step: The update's number, from 1. Memory probes pass a huge one, so that they find all
            layers unfrozen.
        durations: (batch,), in seconds after speed perturbation.
        texts: The normalised transcripts.
        speakers: The speakers, with None for an unknown one.
        languages: The languages, likewise.
        columns: The manifest's other columns, as a dict for each utterance.
        timelines: For each row its `segments`, with their `start`, `end` and `tokens` on the host.
            Only a window that `Augmentation.joining` has made has more than one.
    """

    ids: list[str]
    features: Tensor
    feature_lengths: Tensor
    tokens: Tensor
    token_lengths: Tensor
    step: int
    durations: Tensor = field(default_factory=lambda: torch.zeros(0))
    texts: list[str] = field(default_factory=list)
    speakers: list[str | None] = field(default_factory=list)
    languages: list[str | None] = field(default_factory=list)
    columns: list[dict[str, Any]] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)

    @property
    def is_probe(self) -> bool:
        """True if the features and tokens are made up, and the result is thrown away."""
        return self.step == PROBE_STEP


@dataclass(frozen=True)
class Ragged:
    """Sequences end to end in one tensor. A row of zeros follows each, and serves as padding."""

    rows: Tensor  # on any device
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]

    @classmethod
    def from_arrays(cls, sequences: Sequence[np.ndarray], *, pinned: bool) -> "Ragged":
        """Concatenate `sequences` along their first axis, into `pinned` memory if asked."""
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        gap = np.zeros((1, *sequences[0].shape[1:]), sequences[0].dtype)
        shape = int(lengths.sum()) + len(lengths), *gap.shape[1:]
        rows = torch.empty(shape, dtype=torch.from_numpy(gap).dtype, pin_memory=pinned)
        parts = [part for sequence in sequences for part in (sequence, gap)]
        np.concatenate(parts, out=rows.numpy())
        return cls(rows, np.cumsum(lengths + 1) - lengths - 1, lengths)

    def select(self, indices: Sequence[int]) -> "Ragged":
        """Return the sequences at `indices`, without copying their rows."""
        return Ragged(self.rows, self.starts[indices], self.lengths[indices])

    def padded(self, device: torch.device) -> Tensor:
        """Return a new (sequences, longest, ...) tensor on `device`.

        That takes a few operations, however many sequences there are.
        """
        bounds = np.array([self.starts, self.starts + self.lengths])[:, :, None]
        first = int(bounds.min())
        last = int(bounds.max())
        longest = int(self.lengths.max())
        rows = self.rows[first : last + 1].to(device, non_blocking=True)
        starts, gaps = torch.from_numpy(bounds - first).to(device, non_blocking=True).unbind()
        index = (starts + torch.arange(longest, device=device)).clamp_(max=gaps)
        return rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:])


@dataclass(frozen=True)
class Examples:
    """Collated examples, from which any micro-batch can be cut without visiting each."""

    ids: list[str]
    features: Ragged
    tokens: Ragged
    repeats: NDArray[np.int64]  # how many of each one's tokens equal the one before
    seconds: NDArray[np.float32]
    infos: list[UtteranceInfo]
    timelines: list[Timeline]
    deferred: NDArray[np.void] | None = None  # from `stack_deferred`, if `features` are samples

    @property
    def feature_lengths(self) -> NDArray[np.int64]:
        """The numbers of frames, also of features that are still to be computed."""
        if self.deferred is None:
            return self.features.lengths
        return self.deferred["num_frames"]

    @property
    def tensors(self) -> list[Tensor]:
        """The two large tensors, which travel separately from the rest."""
        return [self.features.rows, self.tokens.rows]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Examples":
        """Return the same examples with other `tensors`, such as copies on another device."""
        features, tokens = tensors
        return replace(
            self,
            features=replace(self.features, rows=features),
            tokens=replace(self.tokens, rows=tokens),
        )

    def find_unalignable(self, model: FrameCounter) -> dict[int, str]:
        """Return, by index, why some examples have too few frames for `model`, or are too long."""
        frames = model.output_lengths(torch.tensor(self.feature_lengths)).cpu().numpy()
        token_lengths = torch.tensor(self.tokens.lengths)
        needed = model.frames_needed(token_lengths, torch.tensor(self.repeats)).cpu().numpy()
        fault = "its transcript is too long" if self.tokens.lengths.any() else "it is too short"
        reason = fault + ": it needs {} frames, and the audio gives {:.0f}"
        indices = (needed > frames).nonzero()[0].tolist()
        problems = {index: reason.format(needed[index], frames[index]) for index in indices}
        for sizes, limit, unit in (
            (self.tokens.lengths, model.max_tokens, "tokens"),
            (self.seconds, model.max_seconds, "s"),
        ):
            for index in np.flatnonzero(sizes > (limit or np.inf)).tolist():
                problems[index] = f"it has {sizes[index]:g} {unit}, and the model takes {limit:g}"
        return problems

    def select(self, indices: Sequence[int]) -> "Examples":
        """Return the examples at `indices`, without copying their features."""
        return Examples(
            [self.ids[index] for index in indices],
            self.features.select(indices),
            self.tokens.select(indices),
            self.repeats[indices],
            self.seconds[indices],
            [self.infos[index] for index in indices],
            [self.timelines[index] for index in indices],
            None if self.deferred is None else self.deferred[indices],
        )

    def batch(self, device: torch.device, step: int) -> Batch:
        """Return the padded batch on `device` for the update `step`.

        All of it is a copy, so a model that writes to its input does not spoil a retry.
        """
        texts, speakers, languages, columns = zip(*self.infos, strict=True)
        return Batch(
            ids=list(self.ids),
            features=self.features.padded(device),
            feature_lengths=torch.from_numpy(self.features.lengths.copy()),
            tokens=self.tokens.padded(device),
            token_lengths=torch.from_numpy(self.tokens.lengths.copy()),
            step=step,
            durations=torch.from_numpy(self.seconds.copy()),
            texts=list(texts),
            speakers=list(speakers),
            languages=list(languages),
            columns=list(map(dict, columns)),
            timelines=list(self.timelines),
        )


def pack(examples: Sequence[Example], *, pinned: bool = False) -> Examples:
    """Collate `examples`. A GPU can copy from `pinned` memory while the host goes on."""
    tokens = [np.array(example.tokens, np.int64) for example in examples]
    deferred = [example.deferred for example in examples if example.deferred]
    return Examples(
        [example.id for example in examples],
        Ragged.from_arrays([example.features for example in examples], pinned=pinned),
        Ragged.from_arrays(tokens, pinned=pinned),
        np.array([count_repeats(example.tokens) for example in examples], np.int64),
        np.array([example.seconds for example in examples], np.float32),
        [example.info for example in examples],
        [example.timeline or _single_segment(example) for example in examples],
        stack_deferred(deferred) if deferred else None,
    )


def _single_segment(example: Example) -> Timeline:
    segments = [TimedTokens(0.0, example.seconds, example.tokens)] if example.tokens else []
    return Timeline(segments, None, [])
