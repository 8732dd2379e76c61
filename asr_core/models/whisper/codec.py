"""Whisper's tokenizer, with its special tokens and its languages."""

import codecs
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from asr_core.errors import Refused
from asr_core.models import hub
from asr_core.models.saved import saved_tokenizer
from asr_core.models.whisper.description import describe
from asr_core.text.languages import language_code
from asr_core.tokenizer import FIRST_PIECE, WORD_START, TextCodec

_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")
_ALIASES = {"nb": "no"}  # Whisper's Norwegian is Bokmål.


class WhisperCodec(TextCodec):
    """Byte-level pieces. A `TextCodec`'s ids are those of the model plus `FIRST_PIECE`.

    The attributes are ids of the model. Those of text are below `end`, and those of timestamps
    begin at `first_time`.

    Args:
        content: What `serialize` returns: JSON with the `tokenizer` in the format of the library
            `tokenizers`, and whether the model `is_multilingual`.
    """

    def __init__(self, content: bytes) -> None:
        import tokenizers
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._content = content
        saved = json.loads(content)
        self.definition: dict[str, Any] = saved["tokenizer"]
        self.is_multilingual: bool = saved["is_multilingual"]
        special = {each["content"]: each["id"] for each in self.definition["added_tokens"]}
        self.end: int = special["<|endoftext|>"]
        self.start: int = special["<|startoftranscript|>"]
        self.translate: int = special["<|translate|>"]
        self.transcribe: int = special["<|transcribe|>"]
        self.earlier: int = special["<|startofprev|>"]
        self.no_times: int = special["<|notimestamps|>"]
        self.no_speech = self.no_times - 1  # Its name differs between the models.
        self.first_time = self.no_times + 1
        self.languages: dict[str, int] = {
            match[1]: token
            for name, token in special.items()
            if (match := _LANGUAGE_TOKEN.fullmatch(name))
        }
        self._by_code = {language_code(name): token for name, token in self.languages.items()}
        # Without its special tokens, it spells a transcript that has <|endoftext|> as any text.
        plain = self.definition | {"added_tokens": [], "post_processor": None}
        plain |= {"truncation": None, "padding": None}
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(plain))
        values = {sign: value for value, sign in bytes_to_unicode().items()}
        self._bytes = [
            bytes(map(values.__getitem__, self._backend.id_to_token(token) or ""))
            for token in range(self.end)
        ]
        super().__init__([_to_piece(each) for each in self._bytes])

    def encode(self, text: str) -> list[int]:
        if not text:
            return []
        # Whisper's own transcripts begin with a space.
        return [token + FIRST_PIECE for token in self._backend.encode(f" {text}").ids]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join("".join(self.surfaces_of(tokens)).split())

    def serialize(self) -> bytes:
        return self._content

    def surfaces_of(self, tokens: Sequence[int]) -> list[str]:
        """Give each character to the token that has its last byte, and drop broken characters."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        return [
            decoder.decode(self._bytes[token - FIRST_PIECE]) if token >= FIRST_PIECE else ""
            for token in tokens
        ]

    def has_language(self, language: str | None) -> bool:
        """Return whether the model knows `language`, which may be any tag or name, or None."""
        code = _find_code(language)
        return code in self._by_code if self.is_multilingual else code == "en"

    def choose_language(self, own: str | None, default: str | None) -> int | None:
        """Return the token of an utterance's language, or None if neither argument names one.

        Args:
            own: The language that its manifest gives.
            default: text.language, which also stands in for a language that has no token.
        """
        named = [language for language in (own, default) if language]
        known = [language for language in named if self.has_language(language)]
        if named and not known and not self.is_multilingual:
            raise Refused(
                f"This Whisper model is for English alone, not for {named[0]}. Take a multilingual "
                "one, whose name has no .en."
            )
        if named and not known:
            raise Refused(
                f"Whisper has no token for the language {named[0]}. Borrow that of a related one, "
                f"with text.language or --language. It has {' '.join(sorted(self.languages))}."
            )
        return self._by_code[_find_code(known[0])] if known and self.is_multilingual else None

    def prefix(self, language: int | None, *, timestamps: bool) -> list[int]:
        """Return the tokens before a transcript in `language`, with or without `timestamps`."""
        tokens = [self.start] if language is None else [self.start, language, self.transcribe]
        return tokens if timestamps else [*tokens, self.no_times]


def load_codec(name: str) -> WhisperCodec:
    """Return the tokenizer of the checkpoint that is being loaded, or else of the model `name`."""
    is_multilingual = describe(name)["generation"]["is_multilingual"]
    saved = saved_tokenizer()
    if saved:
        return _build_codec(saved)
    import transformers

    backend = hub.load_tokenizer(name, transformers.WhisperTokenizer).backend_tokenizer
    if backend.token_to_id("<|notimestamps|>") is None or backend.token_to_id("a") is None:
        raise Refused(
            f"{name} has no tokenizer of Whisper's. Put tokenizer.json and tokenizer_config.json "
            "of the model that it was made from into its folder."
        )
    content = {"tokenizer": json.loads(backend.to_str()), "is_multilingual": is_multilingual}
    return _build_codec(json.dumps(content, ensure_ascii=False).encode())


_build_codec = lru_cache(1)(WhisperCodec)  # A start asks for it twice.


def _find_code(language: str | None) -> str | None:
    code = language_code(language) if language else None
    return _ALIASES.get(code, code) if code else ""


def _to_piece(content: bytes) -> str:
    """Return a distinct name for a token: its text if that can be read, or else its bytes."""
    text = content.decode(errors="replace")
    if text and text.isprintable() and not {"\ufffd", WORD_START} & set(text):
        return text.replace(" ", WORD_START)
    return f"<0x{content.hex()}>"
