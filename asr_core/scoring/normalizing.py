"""The normalisation that `asr score` applies to both texts before it compares them."""

import sys
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from asr_core.errors import Refused, require, require_choice
from asr_core.text import TextConfig
from asr_core.text.languages import language_code

# The package adds these rules to Whisper's own, with which published figures are made.
_ADDED_RULES = (r"\bkinda\b", r"\bsorta\b", r"\bdunno\b", r"\bcause\b")


@dataclass
class Normalizer:
    """The options `--case`, `--punctuation`, `--language` and `--normalizer`."""

    case: str = "keep"
    punctuation: str = "keep"
    language: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        code = language_code(self.language) if self.language else None
        require(not self.language or bool(code), "--language", self.language, "a BCP 47 tag")
        self._has_warned = False
        if self.name is None:
            return
        require_choice("--normalizer", self.name, ("whisper", "whisper-basic"))
        if self.case != "keep" or self.punctuation != "keep":
            raise Refused(
                f"--normalizer {self.name} has its own rules of case and punctuation. Leave out "
                "--case and --punctuation."
            )
        if self.name == "whisper" and code not in (None, "en"):
            raise Refused(
                f"--normalizer whisper is for English, not {self.language}. Whisper's figures for "
                "other languages are by --normalizer whisper-basic."
            )

    def __call__(self, text: str, language: str | None = None) -> str:
        """Normalise `text`. Its own `language`, from a manifest, wins over `--language`."""
        if self.name is None:
            return self._rules.normalize(text, language)
        if not self._has_warned and _has_combining_marks(text):
            self._has_warned = True
            print(
                f"Warning: --normalizer {self.name} takes out combining marks, such as the vowel "
                "signs of Hindi or Thai. That breaks words apart and hides errors. Unless you "
                "compare with Whisper's figures, use --case lower --punctuation remove.",
                file=sys.stderr,
            )
        return " ".join(self._whisper_normalizer(text).split())

    @cached_property
    def _rules(self) -> TextConfig:
        # A hypothesis's <unk> is an error, and sclite's (optional) words are no markers.
        return TextConfig(
            self.case, punctuation=self.punctuation, language=self.language, markers="keep"
        )

    @cached_property
    def _whisper_normalizer(self) -> Callable[[str], str]:
        try:
            from whisper_normalizer.basic import BasicTextNormalizer
            from whisper_normalizer.english import EnglishTextNormalizer
        except ImportError as error:
            raise Refused(
                "--normalizer needs another package. Run `pip install '.[normalizer]'` in a "
                "checkout of asr-core, or `pip install whisper-normalizer`."
            ) from error
        if self.name == "whisper-basic":
            return BasicTextNormalizer()
        english = EnglishTextNormalizer()
        for rule in _ADDED_RULES:
            english.replacers.pop(rule, None)
        return english


def _has_combining_marks(text: str) -> bool:
    """Return whether it has marks that, unlike an acute accent, do not compose with a letter."""
    if text.isascii():
        return False
    composed = unicodedata.normalize("NFKC", text.lower())
    return any(unicodedata.category(each).startswith("M") for each in composed)
