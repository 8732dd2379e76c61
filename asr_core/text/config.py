"""The `text` settings, and the normalisation that they stand for."""

import re
import unicodedata
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from asr_core.errors import require, require_choice
from asr_core.text import case, markers, punctuation
from asr_core.text.languages import code_of
from asr_core.text.normalized import Draft, Normalized
from asr_core.text.pairs import read_pairs
from asr_core.text.replacing import Replacer

_REVISION = 3  # Raise it when the same settings give another text, so that caches are made again.
_DONE = {"keep": "kept", "remove": "removed"}


@dataclass
class TextConfig:
    case: str = "upper"
    unicode: str = "NFC"
    remove: str | None = None  # a regular expression, for what the other rules leave
    punctuation: str = "keep"
    language: str | None = None
    markers: str = "remove"
    # A file of pairs, or the pairs. A file's pairs take its place here, so that a run keeps them
    # and a model carries them to other machines.
    replace: Any = None

    def __post_init__(self) -> None:
        require_choice("text.case", self.case, ("upper", "lower", "keep"))
        require_choice("text.unicode", self.unicode, ("NFC", "NFKC"))
        require_choice("text.punctuation", self.punctuation, ("keep", "remove"))
        require_choice("text.markers", self.markers, ("keep", "remove"))
        is_known = self.language is None or code_of(self.language) is not None
        tag = "a BCP 47 tag, such as tr or zh-Hans (in YAML, put quotes around 'no')"
        require(is_known, "text.language", self.language, tag)
        try:
            re.compile(self.remove or "")
        except re.error as error:
            require(False, "text.remove", self.remove, f"a regular expression ({error})")
        if self.replace is not None:
            self.replace = _pairs_of(self.replace)

    @property
    def description(self) -> str:
        """One line for people, without paths. Two sets of rules have the same one if they agree."""
        parts = ["case kept" if self.case == "keep" else f"{self.case} case", self.unicode]
        parts += [f"markers {_DONE[self.markers]}", f"punctuation {_DONE[self.punctuation]}"]
        if self.language:
            parts.append(f"language {code_of(self.language)}")
        if self.remove:
            parts.append(f"without '{self.remove}'")
        if self.replace:
            parts.append(f"{len(self.replace)} replacements ({self._replacer.digest})")
        return ", ".join(parts)

    @property
    def key(self) -> str:
        """All that decides the normalised text, for the keys of caches."""
        return f"{_REVISION} {self.description}"

    def normalize(
        self, text: str, language: str | None = None, *, recurring: Container[str] = ()
    ) -> Normalized:
        """Apply the rules, and give composed Unicode with single spaces between words.

        Args:
            text: A transcript as it was written.
            language: The text's own, which wins over that of the settings.
            recurring: The tags in parentheses that recur in the text's corpus.
        """
        draft = Draft(unicodedata.normalize("NFC", text))
        if self.unicode == "NFKC":
            draft.apply("text.unicode", unicodedata.normalize("NFKC", draft.text))
        if self.remove:
            matches = [match[0] for match in re.finditer(self.remove, draft.text)]
            draft.apply("text.remove", re.sub(self.remove, " ", draft.text), matches)
        draft.apply("HTML", markers.without_html(draft.text))
        if self.replace:
            draft.apply("text.replace", *self._replacer(draft.text))
        found = markers.split(draft.text, recurring)
        parts = list(found)
        if self.markers == "remove":
            parts = [markers.join_speech(found[::2])]
            draft.apply("text.markers", parts[0], found[1::2])
        if self.punctuation == "remove":
            parts[::2] = [punctuation.remove(x, self._code(language)) for x in parts[::2]]
            draft.apply("text.punctuation", " ".join(parts))
        if self.case != "keep":
            draft.apply("text.case", self.in_case(draft.text, language))
        return draft.finish(self.key, found)

    def in_case(self, text: str, language: str | None = None) -> str:
        if self.case == "keep":
            return text
        return (case.upper if self.case == "upper" else case.lower)(text, self._code(language))

    def symbols_in_case(self, symbols: list[str]) -> list[str]:
        """A vocabulary with its single letters in the chosen case, unless that would merge some."""
        cased = [self.in_case(x) if len(x) == len(self.in_case(x)) == 1 else x for x in symbols]
        return cased if len(set(cased)) == len(cased) else symbols

    def _code(self, own: str | None) -> str | None:
        return next(filter(None, map(code_of, filter(None, (own, self.language)))), None)

    @cached_property
    def _replacer(self) -> Replacer:
        return Replacer(self.replace)


def _pairs_of(value: object) -> list[list[str]]:
    if isinstance(value, str | Path):
        path = Path(value).expanduser()
        require(path.is_file(), "text.replace", value, "a file of pairs that exists")
        return read_pairs(path)
    pairs: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    for pair in pairs:
        is_pair = isinstance(pair, list | tuple) and [type(x) for x in pair] == [str, str]
        require(is_pair and bool(pair[0].strip()), "text.replace", value, "a file of pairs")
    return [list(pair) for pair in pairs]
