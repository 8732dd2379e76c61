"""Words with their times and confidences, from tokens and the frames at which those came."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex

from asr_core.decoding.candidates import Emission
from asr_core.decoding.forced import Floats, Path
from asr_core.text.scripts import word_spans
from asr_core.tokenizer import WORD_START, TextCodec, Tokenizer

_TAIL_SECONDS = 0.1
_PUNCTUATION = regex.compile(r"\p{P}+")


class Word(NamedTuple):
    """A recognised or aligned word. In a script without spaces, each character is one.

    Attributes:
        text: The word.
        start: Its start, in seconds.
        end: Its end, in seconds.
        confidence: The probability of its weakest token, from 0 to 1. It is not calibrated.
        spaced: Whether a space comes before it, as none does between Chinese characters.
    """

    text: str
    start: float
    end: float
    confidence: float
    spaced: bool = True


class WordSpan(NamedTuple):
    """A word that has no times yet, and consists of `tokens[first:end]`."""

    text: str
    first: int
    end: int
    spaced: bool


def join_words(words: Iterable[Word]) -> str:
    """Join `words` into a text, with a space before each that is `spaced`."""
    return "".join(f" {word.text}" if word.spaced else word.text for word in words).lstrip(" ")


def group_words(surfaces: Sequence[str]) -> list[WordSpan]:
    """Group tokens into words, given the text of each in `surfaces`.

    A token that is a mere space belongs to no word.
    """
    text = "".join(surfaces).replace(WORD_START, " ")
    token_at = [index for index, surface in enumerate(surfaces) for _ in surface]
    words = []
    for start, end in word_spans(text):
        spaced = start == 0 or text[start - 1].isspace()
        words.append(WordSpan(text[start:end], token_at[start], token_at[end - 1] + 1, spaced))
    return words


def decode_words(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[WordSpan]:
    """Return the words that `tokens` spell in the vocabulary of `tokenizer`."""
    surfaces = tokenizer.surfaces_of(tokens)
    words = group_words(surfaces)
    if not isinstance(tokenizer, TextCodec):
        return words
    if "".join(surfaces).replace(WORD_START, " ").split() == tokenizer.decode(tokens).split():
        return words
    # Its pieces show where the spaces are, but need not join into the text, as bytes do not.
    firsts = sorted({word.first for word in words if word.spaced})
    decoded = []
    for first, limit in pairwise([*firsts, len(tokens)]):
        end = max(word.end for word in words if word.first < limit)
        decoded.append(WordSpan(tokenizer.decode(tokens[first:end]), first, end, True))
    return decoded


def time_by_path(words: Iterable[WordSpan], path: Path, starts: Floats, ends: Floats) -> list[Word]:
    """Time words by a forced alignment, and leave out those that it has skipped.

    A word's confidence is the probability of its least likely token, at that token's best frame.

    Args:
        words: The words, whose spans index the tokens of `path`.
        path: The alignment.
        starts: The start of each frame in seconds.
        ends: The end of each frame in seconds.
    """
    timed = []
    for word in words:
        frames = path.frames[word.first : word.end]
        frames = frames[frames[:, 0] >= 0]
        if len(frames):
            log_prob = min(path.log_probs[first:last].max() for first, last in frames)
            start = float(starts[frames[0, 0]])
            end = float(ends[frames[-1, 1] - 1])
            timed.append(Word(word.text, start, end, float(np.exp(log_prob)), word.spaced))
    return timed


def time_by_emissions(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    emissions: Sequence[Emission],
    frame_start: Callable[[int], float],
) -> list[Word]:
    """Return the words of `tokens`, timed by the `emissions`. `frame_start` gives a frame's time.

    The punctuation after a word says nothing of when that ends, or of how sure it is. A model may
    emit a full stop only as the next sentence begins.
    """
    spoken: list[Emission] = []
    for surface, emission in zip(tokenizer.surfaces_of(tokens), emissions, strict=False):
        is_silent = bool(spoken and _PUNCTUATION.fullmatch(surface))
        spoken.append(spoken[-1] if is_silent else emission)
    timed = []
    for word in decode_words(tokenizer, tokens):
        word_emissions = spoken[word.first : word.end]
        start = float(frame_start(word_emissions[0].frame))
        end = float(frame_start(word_emissions[-1].frame + word_emissions[-1].frames))
        confidence = math.exp(min(each.log_prob for each in word_emissions))
        timed.append(Word(word.text, start, end, confidence, word.spaced))
    return timed


def extend_words(words: Sequence[Word], limit: float) -> list[Word]:
    """Extend each of the `words` a little, up to the next one or to `limit` seconds, and round it.

    A token marks a sound, and not how long that lasts. No two words overlap afterwards, even if
    they share a token, as Chinese characters may.
    """
    extended: list[Word] = []
    for word in reversed(words):
        end = min(word.end + _TAIL_SECONDS, extended[-1].start if extended else limit)
        start, end = round_inwards(max(0.0, min(word.start, end - 0.01)), end)
        extended.append(Word(word.text, start, end, round(word.confidence, 4), word.spaced))
    return extended[::-1]


def round_inwards(start: float, end: float) -> tuple[float, float]:
    """Round `start` up and `end` down to whole milliseconds. All are in seconds."""
    start_ms = math.ceil(round(1000 * start, 3))
    end_ms = max(start_ms, math.floor(round(1000 * end, 3)))
    return start_ms / 1000, end_ms / 1000
