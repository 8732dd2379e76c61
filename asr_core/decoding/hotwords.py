"""Words and phrases that a search is to favour, however its tokens spell them."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from asr_core.errors import Refused
from asr_core.text.scripts import set_apart, split_mixed
from asr_core.tokenizer import UNKNOWN, WORD_START, Tokenizer

log = logging.getLogger(__name__)


class Match(NamedTuple):
    """How far a hypothesis has got."""

    begun: str  # the longest end of its text with which a phrase begins, from the space before it
    letters: int  # of the phrases that it has completed


NO_MATCH = Match(" ", 0)


class Hotwords:
    """Each letter of a whole phrase earns `weight`. A phrase must begin and end with a word.

    `phrases` are normalised text. In a script without spaces each character is a word.
    """

    def __init__(self, phrases: Iterable[str], tokenizer: Tokenizer, weight: float) -> None:
        given = sorted(set(filter(None, phrases)))
        usable = [each for each in given if UNKNOWN not in tokenizer.encode(each)]
        if lost := sorted(set(given) - set(usable)):
            problem = f"The tokenizer cannot spell {len(lost)} hotwords, such as {lost[0]}."
            if not usable:
                raise Refused(f"{problem} Write them as the model's transcripts would have them.")
            log.warning(f"{problem} Those are left out.")
        self.words = {x for each in usable for x in (*each.split(), *split_mixed(each))}
        self._phrases = {f" {' '.join(split_mixed(each))} " for each in usable}
        self._beginnings = {each[:n] for each in self._phrases for n in range(len(each) + 1)}
        self._surfaces = [set_apart(x.replace(WORD_START, " ")) for x in tokenizer.surfaces]
        self._weight, self._step = weight, lru_cache(1 << 18)(self._read)

    def __bool__(self) -> bool:
        return bool(self._phrases)

    def advance(self, match: Match, token: int) -> Match:
        begun, letters = self._step(match.begun, self._surfaces[token])
        return Match(begun, match.letters + letters)

    def outlook(self, match: Match) -> float:
        """With credit for a phrase that has only begun, which keeps it in the beam."""
        pending = 0 if match.begun in self._phrases else _letters(match.begun)
        return self._weight * (match.letters + pending)

    def bonus(self, match: Match) -> float:
        """For a hypothesis that ends here."""
        return self._weight * (match.letters + self._step(match.begun, " ").letters)

    def _read(self, begun: str, text: str) -> Match:
        letters = 0
        for character in text:
            if character == " " and begun.endswith(" "):
                continue
            begun += character
            ends = [begun[n:] for n, each in enumerate(begun) if each == " "]
            letters += next((_letters(end) for end in ends if end in self._phrases), 0)
            begun = next((end for end in ends if end in self._beginnings), "")
        return Match(begun, letters)


def _letters(text: str) -> int:
    return len(text) - text.count(" ")
