"""The one shape that all of a rank's micro-batches take, and cutting a share to fit it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item
from asr_core.data.load.reader import Reader
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.layers.packing import WINDOW

_SAMPLED_TEXTS = 200
_TOKEN_SPREAD = 0.3  # how far one transcript's tokens may exceed what its characters suggest


@dataclass
class _Bin:
    indices: list[int]
    free_frames: int
    free_tokens: int


class StaticShape(NamedTuple):
    """The capacity of a packed micro-batch. Its fields are keys of the event `accelerated`."""

    frames: int  # the encoder's, with a spare one after each utterance
    tokens: int  # with the end symbols
    utterances: int
    longest: int  # more than the frames, or the tokens, of any utterance
    most_tokens: int  # an estimate for one utterance

    @property
    def seconds(self) -> float:
        """The audio that the frames can hold."""
        return 4 * self.frames / FRAMES_PER_SECOND

    def divided(self, parts: int) -> "StaticShape":
        """Return a shape of which `parts` hold about as much. It holds the longest utterance."""
        if parts == 1:
            return self
        frames = max(self.longest, self.frames // parts + self.longest // 2)
        tokens = max(self.most_tokens, self.tokens * frames / self.frames + self.most_tokens / 2)
        utterances = math.ceil(self.utterances * frames / self.frames)
        return self._replace(
            frames=min(self.frames, _round_up(frames)),
            tokens=min(self.tokens, _round_up(tokens)),
            utterances=min(self.utterances, utterances),
        )

    def fallbacks(self, max_seconds: float) -> list["StaticShape"]:
        """Return the ever smaller shapes within `max_seconds`, or else the smallest one."""
        shapes = [self]
        parts = 1
        while parts < self.frames:
            parts += 1 + parts // 3
            smaller = self.divided(parts)
            if smaller.frames < 0.9 * shapes[-1].frames:
                shapes.append(smaller)
        return [shape for shape in shapes if shape.seconds <= max_seconds] or shapes[-1:]

    def cut(self, examples: Examples) -> list[list[int]] | None:
        """Pack `examples` into micro-batches of this shape, each into the first that has space.

        Returns:
            The indices of each micro-batch's examples, or None if one is too long for the shape.
        """
        needs = np.column_stack(
            [count_slots(examples.feature_lengths), examples.tokens.lengths + 1]
        )
        if (needs > (self.longest, min(self.longest, self.tokens))).any():
            return None
        if len(needs) <= self.utterances and (needs.sum(0) <= (self.frames, self.tokens)).all():
            return [list(range(len(needs)))]
        bins: list[_Bin] = []
        for index, (frames, tokens) in enumerate(needs.tolist()):
            for target in bins:
                has_space = frames <= target.free_frames and tokens <= target.free_tokens
                if has_space and len(target.indices) < self.utterances:
                    break
            else:
                target = _Bin([], self.frames, self.tokens)
                bins.append(target)
            target.indices.append(index)
            target.free_frames -= frames
            target.free_tokens -= tokens
        return [each.indices for each in bins]


def count_slots(feature_lengths: np.ndarray) -> np.ndarray:
    """Return the encoder frames that are reserved for each of the `feature_lengths`.

    Each utterance starts at a multiple of four feature frames, and a spare frame follows it.
    """
    return feature_lengths // 4 + 1


def choose_shape(shares: Iterable[Sequence[Item]], reader: Reader) -> StaticShape:
    """Return a shape that holds each of the `shares`, and the longest utterance of `reader`."""
    manifest = reader.manifest
    rate = _tokens_per_character(reader)

    def frames(seconds: np.ndarray) -> int:
        return int(count_slots(np.ceil(seconds * FRAMES_PER_SECOND)).sum())

    def tokens(characters: int, count: int) -> float:
        return characters * rate * (1.02 + _TOKEN_SPREAD / math.sqrt(count)) + count

    slowest = min(reader.augmentation.speeds)
    longest = _round_up(frames(np.array(manifest.milliseconds.max() / 1000 / slowest)) + 1)
    max_tokens = min(longest, _round_up(tokens(int(manifest.characters.max()), 1)))
    needs = [(longest, float(max_tokens), 1)]
    for share in filter(None, shares):
        share_tokens = tokens(sum(item.characters for item in share), len(share))
        needs.append((frames(np.array([item.seconds for item in share])), share_tokens, len(share)))
    peak_frames, peak_tokens, peak_utterances = np.max(needs, axis=0)
    # Later shares may be a little larger than any of these.
    return StaticShape(
        frames=_round_up(peak_frames + 0.1 * peak_utterances),
        tokens=_round_up(peak_tokens),
        utterances=math.ceil(1.1 * peak_utterances) + 1,
        longest=longest,
        most_tokens=max_tokens,
    )


def _tokens_per_character(reader: Reader) -> float:
    tokenizer = reader.tokenizer
    if not tokenizer:
        return 0.0
    count = len(reader.manifest)
    rows = np.linspace(0, count - 1, min(count, _SAMPLED_TEXTS), dtype=int)
    texts = [reader.manifest.text(row) for row in rows]
    return sum(len(tokenizer.encode(text)) for text in texts) / max(1, sum(map(len, texts)))


def _round_up(rows: float) -> int:
    return WINDOW * math.ceil(rows / WINDOW)
