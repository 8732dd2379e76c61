"""A transcript that may allow several wordings, and sclite's notation for it: `{ OK / OKAY }`."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from asr_core.errors import Refused

# Each part is a stretch of text, or a list of alternatives. An empty text stands for sclite's `@`.
# It is made of lists and strings alone, so that it can be stored as JSON.
Wording: TypeAlias = list["str | list[Wording]"]

DEEPEST_NESTING = 50
_NOTHING = "@"
_NOT_WORDS = ("<s>", "</s>", "<eps>")
_TAGS = re.compile(r"(?<=[^\\]);.+")
# A slash only separates alternatives between braces. Elsewhere it is a part of its word.
_TOKEN_OUTSIDE = re.compile(r"\s*([{}]|[^\s{}]+)")
_TOKEN_INSIDE = re.compile(r"\s*([{}/]|[^\s{}/]+)")


def plain(text: str) -> Wording:
    """Return the wording of a text in which no sign has a special meaning."""
    return [text] if text.strip() else []


def parse(text: str, where: str) -> Wording:
    """Read the words of a trn or stm line, with their alternatives at any depth."""
    builder = WordingBuilder()
    position = 0
    while match := (_TOKEN_INSIDE if builder.depth else _TOKEN_OUTSIDE).match(text, position):
        position = match.end()
        token = match[1]
        if token == "{":
            builder.open(where)
        elif token == "}":
            builder.close(where)
        elif token == "/" and builder.depth:
            builder.separate(where)
        else:
            builder.add_word(token)
    return builder.finish(where)


def texts_of(wording: Wording) -> Iterator[str]:
    """Yield each stretch of text, whichever alternative it is in."""
    for part in wording:
        if isinstance(part, str):
            yield part
        else:
            for alternative in part:
                yield from texts_of(alternative)


def merged(wording: Wording) -> Wording:
    """Join neighbouring texts, so that a normaliser sees as much context as there is."""
    parts: Wording = []
    words: list[str] = []
    for part in wording:
        if isinstance(part, str) and part:
            words.append(part)
            continue
        parts += plain(" ".join(words))
        words = []
        parts.append(part if isinstance(part, str) else [merged(each) for each in part])
    return parts + plain(" ".join(words))


class WordingBuilder:
    """Collects words and the marks of alternatives, and refuses marks that do not pair up."""

    def __init__(self) -> None:
        self._wording: Wording = []
        self._open: list[list[Wording]] = []

    @property
    def depth(self) -> int:
        """The number of alternatives that have begun and not ended."""
        return len(self._open)

    def add_word(self, word: str) -> None:
        """Add a word as sclite writes it, where `word;tag` has a tag and `\\;` is a semicolon."""
        if word == _NOTHING or (self.depth and word in _NOT_WORDS):
            self._current.append("")
        elif word not in _NOT_WORDS:
            self._current.append(_TAGS.sub("", word).replace("\\;", ";"))

    @property
    def is_alternative_empty(self) -> bool:
        """Whether an alternative has begun, and has no word yet."""
        return bool(self._open) and not self._current

    def open(self, where: str) -> None:
        if self.depth == DEEPEST_NESTING:
            raise Refused(f"{where} nests alternatives more than {DEEPEST_NESTING} deep.")
        alternatives: list[Wording] = [[]]
        self._current.append(alternatives)
        self._open.append(alternatives)

    def separate(self, where: str) -> None:
        self._require_open(where)
        self._open[-1].append([])

    def close(self, where: str) -> None:
        self._require_open(where)
        alternatives = self._open.pop()
        # As in sclite, only `@` offers to leave the words out, and a stray slash does not.
        alternatives[:] = [each for each in alternatives if each] or [[""]]

    def finish(self, where: str) -> Wording:
        if self._open:
            raise Refused(
                f"{where} begins alternatives that never end. Add the }} or the <ALT_END>."
            )
        return merged(self._wording)

    @property
    def _current(self) -> Wording:
        return self._open[-1][-1] if self._open else self._wording

    def _require_open(self, where: str) -> None:
        if not self._open:
            raise Refused(
                f"{where} goes on with alternatives that never began. Add the {{ or the "
                "<ALT_BEGIN>."
            )
