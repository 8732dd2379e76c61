"""Encoding a text as people write it into the tokens that a model would give for it."""

import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from asr_core.inference.words import WordSpan, group_words
from asr_core.text import TextConfig, punctuation
from asr_core.tokenizer import BLANK, UNKNOWN, WORD_START, Tokenizer


@dataclass(frozen=True)
class EncodedLine:
    """A line's tokens, and the words that they form."""

    tokens: list[int]  # `UNKNOWN` stands for speech that the model cannot spell, such as a number.
    words: list[WordSpan]

    @property
    def has_known_word(self) -> bool:
        """True if any word has a token that the model could recognise."""
        return any(set(self.tokens[word.first : word.end]) != {UNKNOWN} for word in self.words)

    def followed_by(self, other: "EncodedLine") -> "EncodedLine":
        """Return this line with `other` appended."""
        shift = len(self.tokens)
        later = [
            word._replace(first=word.first + shift, end=word.end + shift) for word in other.words
        ]
        return EncodedLine(self.tokens + other.tokens, self.words + later)


class TextEncoder:
    """A tokenizer for written lines, which first normalises them by the model's `text` rules."""

    def __init__(self, tokenizer: Tokenizer, text: TextConfig) -> None:
        self._tokenizer = tokenizer
        self._text = text
        # These are the blank, and the tokens that are only a space or punctuation.
        pieces = enumerate(tokenizer.pieces)
        self.silent_tokens = [BLANK, *(token for token, piece in pieces if _is_silent(piece))]
        self._is_known = lru_cache(None)(
            lambda character: UNKNOWN not in tokenizer.encode(character)
        )

    def __call__(self, line: str, language: str | None = None) -> EncodedLine:
        """Encode `line`, which is in `language` if that is known."""
        text = self.normalize(line, language)
        encoded = zip(self._tokenizer.encode(text), self._tokenizer.split(text), strict=True)
        tokens: list[int] = []
        surfaces: list[str] = []
        for token, surface in encoded:
            if token == UNKNOWN and surfaces[-1:] == [WORD_START]:
                # Word pieces have that space within the word, so it would not be emitted alone.
                tokens[-1] = token
                surfaces[-1] = WORD_START + surface
            else:
                tokens.append(token)
                surfaces.append(surface)
        return EncodedLine(tokens, group_words(surfaces))

    def normalize(self, line: str, language: str | None = None) -> str:
        """Normalise `line` for its `language`, and drop punctuation that the model lacks."""
        text = self._text.normalize(line, language)
        if all(map(self._is_known, text)):
            return text
        mapped = "".join(self._map_character(each) for each in punctuation.simplify(text))
        return " ".join(mapped.split())

    def _map_character(self, character: str) -> str:
        # A file of fairseq's does not say which case its letters are in, so both are tried.
        for candidate in (character, character.swapcase()):
            if self._is_known(candidate):
                return candidate
        if unicodedata.category(character).startswith(("P", "C")):
            return "" if character == "'" else " "
        return character


def _is_silent(piece: str) -> bool:
    """True for a space or punctuation, except the apostrophe, which tells words apart."""
    return "'" not in piece and not punctuation.remove(piece, None).strip(f" {WORD_START}")
