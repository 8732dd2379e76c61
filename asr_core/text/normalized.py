"""A normalised transcript that remembers what the rules did to it."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from asr_core.text import markers


class Change(NamedTuple):
    rule: str
    before: str
    after: str
    found: tuple[str, ...]  # what the rule removed or replaced, if it can say


class Normalized(str):
    """The text carries its own history, since recipes hand preparation plain lists of utterances.

    Any string that is derived from it is a plain one again.
    """

    __slots__ = ("asides", "brackets", "changes", "key", "markers", "rules")
    key: str  # of the settings
    rules: tuple[str, ...]  # all that were applied, in their order
    changes: tuple[Change, ...]
    markers: tuple[str, ...]  # whether they were removed or kept
    asides: tuple[str, ...]  # what stood in parentheses, and was taken for speech
    brackets: tuple[str, ...]  # those that open or close no marker

    @property
    def written(self) -> str:
        """The transcript before the first rule."""
        return self.changes[0].before if self.changes else str(self)


class Draft:
    """A transcript on its way through the rules."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._rules: list[str] = []
        self._changes: list[Change] = []

    def apply(self, rule: str, text: str, found: Iterable[str] = ()) -> None:
        """Go on with `text`, which is what `rule` has made of the draft."""
        self._rules.append(rule)
        if text != self.text and text.split() != self.text.split():
            self._changes.append(Change(rule, tidy(self.text), tidy(text), tuple(found)))
        self.text = text

    def finish(self, key: str, parts: list[str]) -> Normalized:
        """`parts` are what `markers.split` gave."""
        speech = " ".join(parts[::2])
        result = Normalized(tidy(self.text))
        result.key, result.rules = _shared(key, tuple(self._rules))
        result.changes = tuple(self._changes)
        result.markers = tuple(parts[1::2])
        result.asides = tuple(markers.asides(speech))
        result.brackets = tuple(markers.stray_brackets(speech))
        return result


def tidy(text: str) -> str:
    """Return composed Unicode with single spaces between words."""
    return " ".join(unicodedata.normalize("NFC", text).split())


@lru_cache
def _shared(key: str, rules: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Return the same objects for all the transcripts of a corpus, to save memory."""
    return key, rules
