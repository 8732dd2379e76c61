"""The one shape that all of a rank's micro-batches take, and cutting a share to fit it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item
from asr_core.data.load.reader import Reader
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.layers.packing import WINDOW

_SAMPLED_TEXTS = 200
_TOKEN_SPREAD = 0.3  # how far one transcript's tokens may exceed what its characters suggest


class StaticShape(NamedTuple):
    frames: int  # the encoder's, with a spare one after each utterance
    tokens: int  # with the end symbols
    utterances: int
    longest: int  # no utterance has as many frames, or tokens
    most_tokens: int  # an estimate for one utterance

    @property
    def seconds(self) -> float:
        return 4 * self.frames / FRAMES_PER_SECOND

    def divided(self, parts: int) -> "StaticShape":
        """One of which so many hold about as much. It always holds the longest utterance."""
        if parts == 1:
            return self
        frames = max(self.longest, self.frames // parts + self.longest // 2)
        tokens = max(self.most_tokens, self.tokens * frames / self.frames + self.most_tokens / 2)
        utterances = math.ceil(self.utterances * frames / self.frames)
        smaller = self._replace(frames=_whole(frames), tokens=_whole(tokens), utterances=utterances)
        return StaticShape(*map(min, self, smaller))

    def ever_smaller(self, most_seconds: float) -> list["StaticShape"]:
        """The rooms to try in turn, from the first that is within the limit, or else the least."""
        rooms, parts = [self], 1
        while parts < self.frames:
            parts += 1 + parts // 3
            if (room := self.divided(parts)).frames < 0.9 * rooms[-1].frames:
                rooms.append(room)
        return [room for room in rooms if room.seconds <= most_seconds] or rooms[-1:]

    def cut(self, examples: Examples) -> list[list[int]] | None:
        """The places of each micro-batch's examples; None if one of them fits no such room."""
        needs = np.column_stack([slots(examples.feature_lengths), examples.tokens.lengths + 1])
        if (needs > (self.longest, min(self.longest, self.tokens))).any():
            return None
        if len(needs) <= self.utterances and (needs.sum(0) <= self[:2]).all():
            return [list(range(len(needs)))]
        pieces: list[list[int]] = []
        left: list[tuple[int, int]] = []
        for place, (frames, tokens) in enumerate(needs.tolist()):
            fits = (
                n
                for n, free in enumerate(left)
                if frames <= free[0] and tokens <= free[1] and len(pieces[n]) < self.utterances
            )
            if (n := next(fits, len(left))) == len(left):
                pieces.append([])
                left.append((self.frames, self.tokens))
            pieces[n].append(place)
            left[n] = left[n][0] - frames, left[n][1] - tokens
        return pieces


def slots(feature_lengths: np.ndarray) -> np.ndarray:
    """Each utterance starts at a multiple of four feature frames, and a spare one follows it."""
    return feature_lengths // 4 + 1


def shape_for(shares: Iterable[Sequence[Item]], reader: Reader) -> StaticShape:
    """One that holds each of these shares whole, and the set's longest utterance."""
    manifest, rate = reader.manifest, _tokens_per_character(reader)

    def frames(seconds: np.ndarray) -> int:
        return int(slots(np.ceil(seconds * FRAMES_PER_SECOND)).sum())

    def tokens(characters: int, count: int) -> float:
        return characters * rate * (1.02 + _TOKEN_SPREAD / math.sqrt(count)) + count

    slowest = min(reader.augmentation.speeds)
    longest = _whole(frames(np.array(manifest.milliseconds.max() / 1000 / slowest)) + 1)
    most_tokens = min(longest, _whole(tokens(int(manifest.characters.max()), 1)))
    needs = [(longest, float(most_tokens), 1)]
    for share in filter(None, shares):
        said = tokens(sum(item.characters for item in share), len(share))
        needs.append((frames(np.array([item.seconds for item in share])), said, len(share)))
    most = np.max(needs, axis=0)
    # Later shares may be a little larger than any of these.
    utterances = math.ceil(1.1 * most[2]) + 1
    return StaticShape(
        _whole(most[0] + 0.1 * most[2]), _whole(most[1]), utterances, longest, most_tokens
    )


def _tokens_per_character(reader: Reader) -> float:
    if not (tokenizer := reader.tokenizer):
        return 0.0
    count = len(reader.manifest)
    rows = np.linspace(0, count - 1, min(count, _SAMPLED_TEXTS), dtype=int)
    texts = [reader.manifest.text(row) for row in rows]
    return sum(len(tokenizer.encode(text)) for text in texts) / max(1, sum(map(len, texts)))


def _whole(rows: float) -> int:
    return WINDOW * math.ceil(rows / WINDOW)
