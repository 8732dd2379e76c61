"""The `text` settings, and the normalisation that they stand for."""

import re
import unicodedata
from dataclasses import dataclass

from asr_core.errors import require, require_choice
from asr_core.text import case, punctuation
from asr_core.text.languages import code_of


@dataclass
class TextConfig:
    case: str = "upper"
    unicode: str = "NFC"
    remove: str | None = None  # a regular expression, such as one for [noise]
    punctuation: str = "keep"
    language: str | None = None

    def __post_init__(self) -> None:
        require_choice("text.case", self.case, ("upper", "lower", "keep"))
        require_choice("text.unicode", self.unicode, ("NFC", "NFKC"))
        require_choice("text.punctuation", self.punctuation, ("keep", "remove"))
        is_known = self.language is None or code_of(self.language) is not None
        tag = "a BCP 47 tag, such as tr or zh-Hans (in YAML, put quotes around 'no')"
        require(is_known, "text.language", self.language, tag)
        try:
            re.compile(self.remove or "")
        except re.error as error:
            require(False, "text.remove", self.remove, f"a regular expression ({error})")

    @property
    def key(self) -> str:
        """All that decides the normalised text."""
        return repr(self)

    def normalize(self, text: str, language: str | None = None) -> str:
        """Composed Unicode in the chosen case, with single spaces between words.

        `language` is the text's own, which wins over that of the settings.
        """
        text = unicodedata.normalize("NFKC" if self.unicode == "NFKC" else "NFC", text)
        if self.remove:
            text = re.sub(self.remove, " ", text)
        if self.punctuation == "remove":
            text = punctuation.remove(text, self._code(language))
        return " ".join(unicodedata.normalize("NFC", self.in_case(text, language)).split())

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
