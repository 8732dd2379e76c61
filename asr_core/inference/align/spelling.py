"""A text as people write it, in the tokens that a model would hear."""

import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from asr_core.inference.words import Spelling, spellings
from asr_core.text import TextConfig, punctuation
from asr_core.tokenizer import BLANK, UNKNOWN, WORD_START, Tokenizer


@dataclass(frozen=True)
class Script:
    tokens: list[int]  # the unknown one for what is spoken somehow, such as a number
    words: list[Spelling]

    @property
    def is_spelt(self) -> bool:
        """Whether the model could recognise any of it."""
        return any(set(self.tokens[x.first : x.end]) != {UNKNOWN} for x in self.words)

    def followed_by(self, other: "Script") -> "Script":
        shift = len(self.tokens)
        later = [x._replace(first=x.first + shift, end=x.end + shift) for x in other.words]
        return Script(self.tokens + other.tokens, self.words + later)


class Speller:
    def __init__(self, tokenizer: Tokenizer, text: TextConfig) -> None:
        self._tokenizer = tokenizer
        self._text = text
        # The blank, and the tokens that are only a space or punctuation.
        pieces = enumerate(tokenizer.pieces)
        self.silent_tokens = [BLANK, *(token for token, piece in pieces if _is_silent(piece))]
        self._is_known = lru_cache(None)(lambda sign: UNKNOWN not in tokenizer.encode(sign))

    def __call__(self, line: str, language: str | None = None) -> Script:
        text = self.sounded(line, language)
        spelt = zip(self._tokenizer.encode(text), self._tokenizer.split(text), strict=True)
        tokens, surfaces = list[int](), list[str]()
        for token, surface in spelt:
            if token == UNKNOWN and surfaces[-1:] == [WORD_START]:
                # Word pieces have that space within the word, so it would not be heard by itself.
                tokens[-1], surfaces[-1] = token, WORD_START + surface
            else:
                tokens.append(token)
                surfaces.append(surface)
        return Script(tokens, spellings(surfaces))

    def sounded(self, line: str, language: str | None = None) -> str:
        """Normalised, and without punctuation that the model has never seen."""
        text = self._text.normalize(line, language)
        if all(map(self._is_known, text)):
            return text
        return " ".join("".join(map(self._sound, punctuation.plain(text))).split())

    def _sound(self, sign: str) -> str:
        """A file of fairseq's does not say which case its letters are in, so both are tried."""
        if known := next(filter(self._is_known, (sign, sign.swapcase())), None):
            return known
        if unicodedata.category(sign).startswith(("P", "C")):
            return "" if sign == "'" else " "
        return sign


def _is_silent(piece: str) -> bool:
    """An apostrophe is not, since it tells one word from another."""
    return "'" not in piece and not punctuation.remove(piece, None).strip(f" {WORD_START}")
