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
from asr_core.text.languages import language_code
from asr_core.text.normalized import Draft, Normalized
from asr_core.text.pairs import read_pairs
from asr_core.text.replacing import Replacer

_REVISION = 3  # Raise it when the same settings give another text, so that caches are made again.
_PARTICIPLES = {"keep": "kept", "remove": "removed"}


@dataclass
class TextConfig:
    """Text normalisation.

    The rules are stored with the model. They also apply to references, and to the words of a
    language model, a lexicon and hotwords.

    Attributes:
        case: `upper`, `lower` or `keep`.
        unicode: The Unicode normal form. `NFC` composes accents, and `NFKC` also folds widths and
            ligatures.
        remove: A regular expression whose matches are deleted, such as one for speakers' labels.
            Its backslashes need no escaping for Hydra.
        punctuation: `keep`, or `remove` for punctuation that is not spoken. Spoken signs such as
            `%`, and those inside a word, always stay.
        language: A BCP 47 tag such as `tr`, for that language's rules of case and punctuation. A
            manifest's own language wins over it.
        markers: `remove` or `keep`, for markers such as `[noise]` and `(laughs)`. A kept marker
            stays whole, with its brackets.
        replace: A file of pairs, each a word or sign and what is said for it. The pairs take the
            path's place in the run's settings, so the run and its exports no longer need the file,
            and an edit of it counts only for a command that names it.
    """

    case: str = "upper"
    unicode: str = "NFC"
    remove: str | None = None
    punctuation: str = "keep"
    language: str | None = None
    markers: str = "remove"
    replace: Any = None

    def __post_init__(self) -> None:
        require_choice("text.case", self.case, ("upper", "lower", "keep"))
        require_choice("text.unicode", self.unicode, ("NFC", "NFKC"))
        require_choice("text.punctuation", self.punctuation, ("keep", "remove"))
        require_choice("text.markers", self.markers, ("keep", "remove"))
        is_known = self.language is None or language_code(self.language) is not None
        tag = "a BCP 47 tag, such as tr or zh-Hans (in YAML, put quotes around 'no')"
        require(is_known, "text.language", self.language, tag)
        try:
            re.compile(self.remove or "")
        except re.error as error:
            require(False, "text.remove", self.remove, f"a regular expression ({error})")
        if self.replace is not None:
            self.replace = _load_pairs(self.replace)

    @property
    def description(self) -> str:
        """The rules in one line, without paths. Settings that agree have the same description."""
        parts = ["case kept" if self.case == "keep" else f"{self.case} case", self.unicode]
        parts += [
            f"markers {_PARTICIPLES[self.markers]}",
            f"punctuation {_PARTICIPLES[self.punctuation]}",
        ]
        if self.language:
            parts.append(f"language {language_code(self.language)}")
        if self.remove:
            parts.append(f"without '{self.remove}'")
        if self.replace:
            parts.append(f"{len(self.replace)} replacements ({self._replacer.digest})")
        return ", ".join(parts)

    @property
    def key(self) -> str:
        """A string of all that decides the normalised text, for the keys of caches."""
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
        draft.apply("HTML", markers.strip_html(draft.text))
        if self.replace:
            draft.apply("text.replace", *self._replacer(draft.text))
        found = markers.split(draft.text, recurring)
        parts = list(found)  # Speech has the even places, and markers have the odd ones.
        if self.markers == "remove":
            parts = [markers.join_speech(found[::2])]
            draft.apply("text.markers", parts[0], found[1::2])
        if self.punctuation == "remove":
            code = self._language_code(language)
            parts[::2] = [punctuation.remove(speech, code) for speech in parts[::2]]
            draft.apply("text.punctuation", " ".join(parts))
        if self.case != "keep":
            draft.apply("text.case", self.apply_case(draft.text, language))
        return draft.finish(self.key, found)

    def apply_case(self, text: str, language: str | None = None) -> str:
        """Return `text` in the chosen case. Its own `language` wins over that of the settings."""
        if self.case == "keep":
            return text
        convert = case.upper if self.case == "upper" else case.lower
        return convert(text, self._language_code(language))

    def apply_case_to_symbols(self, symbols: list[str]) -> list[str]:
        """Return `symbols` with single letters in the chosen case, unless two would become one."""
        cased = [
            self.apply_case(x) if len(x) == len(self.apply_case(x)) == 1 else x for x in symbols
        ]
        return cased if len(set(cased)) == len(cased) else symbols

    def _language_code(self, language: str | None) -> str | None:
        """Return the code of a text's own language, or else that of the settings."""
        for name in (language, self.language):
            code = language_code(name) if name else None
            if code:
                return code
        return None

    @cached_property
    def _replacer(self) -> Replacer:
        return Replacer(self.replace)


def _load_pairs(value: object) -> list[list[str]]:
    if isinstance(value, str | Path):
        path = Path(value).expanduser()
        require(path.is_file(), "text.replace", value, "a file of pairs that exists")
        return read_pairs(path)
    pairs: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    for pair in pairs:
        is_pair = isinstance(pair, list | tuple) and [type(x) for x in pair] == [str, str]
        require(is_pair and bool(pair[0].strip()), "text.replace", value, "a file of pairs")
    return [list(pair) for pair in pairs]
