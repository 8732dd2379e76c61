"""Loaded utterances, and padded batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr_core.data.manifest import About
from asr_core.layers.probing import PROBE_STEP
from asr_core.tokenizer import count_repeats


class FrameCounter(Protocol):
    """The methods of `SpeechModel` that tell whether a transcript fits its audio."""

    def output_lengths(self, lengths: Tensor) -> Tensor: ...

    def frames_needed(self, token_lengths: Tensor, repeats: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Example:
    id: str
    features: NDArray[np.float32]  # (time, bins)
    tokens: list[int]
    recovered_from: str | None = None  # an I/O error that went away
    seconds: float = 0.0
    about: About = field(default_factory=lambda: About("", None, None, {}))
    left_to_do: list[int] | None = None  # if given, `features` are bare samples: see `FrontEnd`


@dataclass(frozen=True)
class Batch:
    """A micro-batch. Lengths stay on the CPU, so reading them never waits for a GPU."""

    ids: list[str]
    features: Tensor  # (batch, time, bins), padded with zeros
    feature_lengths: Tensor  # (batch,)
    tokens: Tensor  # (batch, length), padded with blanks
    token_lengths: Tensor  # (batch,)
    step: int  # the update's number. Memory probes pass a huge one, so that all is unfrozen.
    durations: Tensor = field(default_factory=lambda: torch.zeros(0))  # (batch,), in seconds
    texts: list[str] = field(default_factory=list)
    speakers: list[str | None] = field(default_factory=list)
    languages: list[str | None] = field(default_factory=list)
    columns: list[dict[str, Any]] = field(default_factory=list)  # the manifest's others

    @property
    def is_probe(self) -> bool:
        """If so, features and tokens are made up, and the result is thrown away."""
        return self.step == PROBE_STEP


@dataclass(frozen=True)
class Ragged:
    """Sequences end to end in one tensor. A row of zeros follows each, and serves as padding."""

    rows: Tensor  # on any device
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], *, pinned: bool) -> "Ragged":
        lengths = np.array([len(each) for each in sequences], np.int64)
        gap = np.zeros((1, *sequences[0].shape[1:]), sequences[0].dtype)
        shape = int(lengths.sum()) + len(lengths), *gap.shape[1:]
        rows = torch.empty(shape, dtype=torch.from_numpy(gap).dtype, pin_memory=pinned)
        np.concatenate([part for each in sequences for part in (each, gap)], out=rows.numpy())
        return cls(rows, np.cumsum(lengths + 1) - lengths - 1, lengths)

    def select(self, places: Sequence[int]) -> "Ragged":
        return Ragged(self.rows, self.starts[places], self.lengths[places])

    def padded(self, device: torch.device) -> Tensor:
        """A new (sequences, longest, ...), in a few operations however many sequences there are."""
        bounds = np.array([self.starts, self.starts + self.lengths])[:, :, None]
        first, last, longest = int(bounds.min()), int(bounds.max()), int(self.lengths.max())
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
    about: list[About]
    left_to_do: NDArray[np.int64] | None = None  # a row for each, which begins with its frames

    @property
    def feature_lengths(self) -> NDArray[np.int64]:
        return self.features.lengths if self.left_to_do is None else self.left_to_do[:, 0]

    def unalignable(self, model: FrameCounter) -> dict[int, str]:
        """The places of those with too few frames for their tokens, and the reason."""
        frames = model.output_lengths(torch.tensor(self.feature_lengths)).cpu().numpy()
        counts = torch.tensor(self.tokens.lengths), torch.tensor(self.repeats)
        needed = model.frames_needed(*counts).cpu().numpy()
        fault = "its transcript is too long" if self.tokens.lengths.any() else "it is too short"
        reason = fault + ": it needs {} frames, and the audio gives {:.0f}"
        places = (needed > frames).nonzero()[0].tolist()
        return {place: reason.format(needed[place], frames[place]) for place in places}

    def select(self, places: Sequence[int]) -> "Examples":
        return Examples(
            [self.ids[place] for place in places],
            self.features.select(places),
            self.tokens.select(places),
            self.repeats[places],
            self.seconds[places],
            [self.about[place] for place in places],
            None if self.left_to_do is None else self.left_to_do[places],
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [self.features.rows, self.tokens.rows]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Examples":
        """The same, with copies of `tensors` that are somewhere else."""
        features, tokens = tensors
        return replace(
            self,
            features=replace(self.features, rows=features),
            tokens=replace(self.tokens, rows=tokens),
        )

    def batch(self, device: torch.device, step: int) -> Batch:
        """All of it is new, so a model that writes to its input does not spoil a retry."""
        texts, speakers, languages, columns = map(list, zip(*self.about, strict=True))
        return Batch(
            ids=list(self.ids),
            features=self.features.padded(device),
            feature_lengths=torch.from_numpy(self.features.lengths.copy()),
            tokens=self.tokens.padded(device),
            token_lengths=torch.from_numpy(self.tokens.lengths.copy()),
            step=step,
            durations=torch.from_numpy(self.seconds.copy()),
            texts=texts,
            speakers=speakers,
            languages=languages,
            columns=list(map(dict, columns)),
        )


def pack(examples: Sequence[Example], *, pinned: bool = False) -> Examples:
    """A GPU can copy from `pinned` memory while the host goes on."""
    return Examples(
        [each.id for each in examples],
        Ragged.of([each.features for each in examples], pinned=pinned),
        Ragged.of([np.array(each.tokens, np.int64) for each in examples], pinned=pinned),
        np.array([count_repeats(each.tokens) for each in examples], np.int64),
        np.array([each.seconds for each in examples], np.float32),
        [each.about for each in examples],
        np.array([each.left_to_do for each in examples]) if examples[0].left_to_do else None,
    )
