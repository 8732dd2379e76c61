"""A normalised transcript that remembers what the rules did to it."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from asr_core.text import markers


class Change(NamedTuple):
    """The effect of one rule on a transcript."""

    rule: str
    before: str
    after: str
    found: tuple[str, ...]  # What the rule has removed or replaced, if it can say.


class Normalized(str):
    """A normalised transcript, with a record of what the rules did to it.

    The text carries that record itself, since recipes hand plain lists of utterances to
    preparation. Any string that is derived from it is a plain one again.

    Attributes:
        key: The `TextConfig.key` of the settings.
        rules: The rules that were applied, in their order.
        changes: The effects of the rules that changed the text.
        markers: The markers that it had, whether they were removed or kept.
        asides: The passages in parentheses that were taken for speech.
        brackets: The brackets that open or close no marker.
    """

    __slots__ = ("asides", "brackets", "changes", "key", "markers", "rules")
    key: str
    rules: tuple[str, ...]
    changes: tuple[Change, ...]
    markers: tuple[str, ...]
    asides: tuple[str, ...]
    brackets: tuple[str, ...]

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
        """Go on with `text`, which `rule` has made by removing or replacing what it has `found`."""
        self._rules.append(rule)
        if text != self.text and text.split() != self.text.split():
            self._changes.append(Change(rule, tidy(self.text), tidy(text), tuple(found)))
        self.text = text

    def finish(self, key: str, parts: list[str]) -> Normalized:
        """Return the result, given the settings' `key` and the `parts` from `markers.split`."""
        speech = " ".join(parts[::2])
        result = Normalized(tidy(self.text))
        result.key, result.rules = _intern(key, tuple(self._rules))
        result.changes = tuple(self._changes)
        result.markers = tuple(parts[1::2])
        result.asides = tuple(markers.find_asides(speech))
        result.brackets = tuple(markers.find_stray_brackets(speech))
        return result


def tidy(text: str) -> str:
    """Return `text` as composed Unicode with single spaces between words."""
    return " ".join(unicodedata.normalize("NFC", text).split())


@lru_cache
def _intern(key: str, rules: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Return the same objects for all the transcripts of a corpus, to save memory."""
    return key, rules
