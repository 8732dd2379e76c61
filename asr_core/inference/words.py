"""Words with their times and confidences, from a path through the frames."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asr_core.decoding.candidates import Emission
from asr_core.decoding.forced import Floats, Path
from asr_core.text.scripts import word_spans
from asr_core.tokenizer import WORD_START, TextCodec, Tokenizer

_TAIL_SECONDS = 0.1


class Word(NamedTuple):
    text: str
    start: float  # in seconds
    end: float
    confidence: float  # from 0 to 1
    spaced: bool = True  # whether a space comes before it, as none does between Chinese characters


class Spelling(NamedTuple):
    """A word, and the places of its tokens."""

    text: str
    first: int
    end: int
    spaced: bool


def text_of(words: Iterable[Word]) -> str:
    return "".join(f" {word.text}" if word.spaced else word.text for word in words).lstrip(" ")


def spellings(surfaces: Sequence[str]) -> list[Spelling]:
    """From the text that each token stands for. A token that is a mere space is in no word."""
    text = "".join(surfaces).replace(WORD_START, " ")
    owners = [place for place, surface in enumerate(surfaces) for _ in surface]
    return [
        Spelling(text[a:b], owners[a], owners[b - 1] + 1, a == 0 or text[a - 1].isspace())
        for a, b in word_spans(text)
    ]


def words_of(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[Spelling]:
    """Return the words that `tokens` spell in the vocabulary of `tokenizer`."""
    words = spellings([tokenizer.surfaces[token] for token in tokens])
    if not isinstance(tokenizer, TextCodec):
        return words
    # Its pieces show where the spaces are, but need not join into the text, as bytes do not.
    firsts = sorted({word.first for word in words if word.spaced})
    decoded = []
    for first, limit in pairwise([*firsts, len(tokens)]):
        end = max(word.end for word in words if word.first < limit)
        decoded.append(Spelling(tokenizer.decode(tokens[first:end]), first, end, True))
    return decoded


def timed(words: Iterable[Spelling], path: Path, starts: Floats, ends: Floats) -> list[Word]:
    """Those that the path has not passed over. `starts` and `ends` are the times of its frames."""
    found = []
    for word in words:
        frames = path.frames[word.first : word.end]
        if len(frames := frames[frames[:, 0] >= 0]):
            surest = [path.log_probs[first:end].max() for first, end in frames]
            times = float(starts[frames[0, 0]]), float(ends[frames[-1, 1] - 1])
            found.append(Word(word.text, *times, float(np.exp(min(surest))), word.spaced))
    return found


def emitted(
    words: Iterable[Spelling], emissions: Sequence[Emission], time_of: Callable[[int], float]
) -> list[Word]:
    """For a search that says when each token came. `time_of` gives a frame's start."""
    found = []
    for word in words:
        own = emissions[word.first : word.end]
        times = float(time_of(own[0].frame)), float(time_of(own[-1].frame + 1))
        found.append(Word(word.text, *times, math.exp(min(x.log_prob for x in own)), word.spaced))
    return found


def drawn_out(words: Sequence[Word], limit: float) -> list[Word]:
    """A token marks a sound, not how long it lasts. So each word gets some of the time after it.

    No two overlap, even if they share a token, as Chinese characters may.
    """
    finished: list[Word] = []
    for word in reversed(words):
        end = min(word.end + _TAIL_SECONDS, finished[-1].start if finished else limit)
        times = rounded(max(0.0, min(word.start, end - 0.01)), end)
        finished.append(Word(word.text, *times, round(word.confidence, 4), word.spaced))
    return finished[::-1]


def rounded(start: float, end: float) -> tuple[float, float]:
    """To milliseconds, and inwards."""
    first = math.ceil(round(1000 * start, 3))
    return first / 1000, max(first, math.floor(round(1000 * end, 3))) / 1000
