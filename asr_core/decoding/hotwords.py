"""Contextual biasing: words and phrases that a search favours, however its tokens spell them."""

import logging
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from asr_core.errors import Refused
from asr_core.text.scripts import space_out_characters, split_mixed
from asr_core.tokenizer import UNKNOWN, WORD_START, Tokenizer

log = logging.getLogger(__name__)
_LAST_CHARACTER = chr(0x10FFFF)


class Match(NamedTuple):
    """A hypothesis's progress through the hotwords."""

    partial: str  # the longest suffix of its text that begins a phrase, with the space before it
    earned: float  # by the phrases that it has completed
    pending: float  # credit for a phrase that has only begun, which keeps it in the beam


NO_MATCH = Match(" ", 0.0, 0.0)


class Hotwords:
    """The bonus that a hypothesis earns for whole phrases, which begin and end with a word.

    Args:
        phrases: Normalised text. In a script without spaces each character is a word.
        tokenizer: The model's. Phrases that it cannot spell are left out.
        weight: The bonus for each letter of a phrase.
        scores: For some phrases, a bonus for each token instead, as sherpa-onnx counts it.
    """

    def __init__(
        self,
        phrases: Iterable[str],
        tokenizer: Tokenizer,
        weight: float,
        scores: Mapping[str, float] | None = None,
    ) -> None:
        self.words: set[str] = set()
        self._weights: dict[str, float] = {}  # each phrase's bonus for a letter
        for phrase in _keep_spellable(phrases, tokenizer):
            words = split_mixed(phrase)
            self.words.update(phrase.split(), words)
            phrase_weight = weight
            if scores and phrase in scores:
                tokens = sum(piece != WORD_START for piece in tokenizer.split(phrase))
                phrase_weight = scores[phrase] * tokens / _count_letters(phrase)
            self._weights[f" {' '.join(words)} "] = phrase_weight
        # In sorted order the phrases with one beginning are neighbours, so no beginning is stored.
        self._sorted = sorted(self._weights)
        self._sorted_weights = np.array([self._weights[phrase] for phrase in self._sorted])
        self._tokenizer = tokenizer
        self._step = lru_cache(1 << 18)(self._consume)

    def __bool__(self) -> bool:
        return bool(self._weights)

    def advance(self, match: Match, token: int) -> Match:
        """Return the progress of a hypothesis at `match` after one more `token`."""
        step = self._step(match.partial, self._surfaces[token])
        return Match(step.partial, match.earned + step.earned, step.pending)

    def advance_by_text(self, match: Match, text: str) -> Match:
        """Return the progress at `match` after more `text`, in which punctuation may end a phrase.

        It is for a model whose tokens are bytes, and whose text has punctuation.
        """
        for character in text:
            step = self._step(match.partial, space_out_characters(character))
            if unicodedata.category(character).startswith("P") and not step.pending:
                step = self._step(match.partial, " ")
            match = Match(step.partial, match.earned + step.earned, step.pending)
        return match

    def lookahead(self, match: Match) -> float:
        """Return the bonus by which a hypothesis at `match` is ranked while it grows."""
        return match.earned + match.pending

    def bonus(self, match: Match) -> float:
        """Return the bonus of a hypothesis that ends at `match`."""
        return match.earned + self._step(match.partial, " ").earned

    @cached_property
    def _surfaces(self) -> list[str]:
        return [space_out_characters(x.replace(WORD_START, " ")) for x in self._tokenizer.surfaces]

    def _consume(self, partial: str, text: str) -> Match:
        earned = 0.0
        for character in text:
            if character == " " and partial.endswith(" "):
                continue
            suffixes = _word_suffixes(partial + character)
            bonuses = (self._weights.get(suffix, 0) * _count_letters(suffix) for suffix in suffixes)
            earned += max(bonuses, default=0)
            open_suffixes = (x for x in suffixes if self._weights_with_prefix(x).size)
            partial = next(open_suffixes, "")
        if partial in self._weights:
            return Match(partial, earned, 0.0)
        credits = (
            self._weights_with_prefix(suffix).max(initial=0) * _count_letters(suffix)
            for suffix in _word_suffixes(partial)
        )
        return Match(partial, earned, float(max(credits, default=0)))

    def _weights_with_prefix(self, prefix: str) -> np.ndarray:
        """Return the weights of the phrases that begin with `prefix`."""
        first = bisect_left(self._sorted, prefix)
        last = bisect_left(self._sorted, prefix + _LAST_CHARACTER, first)
        return self._sorted_weights[first:last]


def _keep_spellable(phrases: Iterable[str], tokenizer: Tokenizer) -> list[str]:
    given = sorted(set(filter(None, phrases)))
    usable = [phrase for phrase in given if UNKNOWN not in tokenizer.encode(phrase)]
    unspellable = sorted(set(given) - set(usable))
    if unspellable:
        problem = (
            f"The tokenizer cannot spell {len(unspellable)} hotwords, such as {unspellable[0]}."
        )
        if not usable:
            raise Refused(f"{problem} Write them as the model's transcripts would have them.")
        log.warning(f"{problem} Those are left out.")
    return usable


def _word_suffixes(text: str) -> list[str]:
    """Return the suffixes of `text` that begin with a space, the longest first."""
    return [text[index:] for index, character in enumerate(text) if character == " "]


def _count_letters(text: str) -> int:
    return len(text) - text.count(" ")
