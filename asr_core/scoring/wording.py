"""A transcript that may allow several wordings, and sclite's notation for it: `{ OK / OKAY }`."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from asr_core.errors import Refused

# Each part is a stretch of text, or a list of alternatives. An empty text stands for sclite's `@`.
# It is made of lists and strings alone, so that it can be stored as JSON.
Wording: TypeAlias = list["str | list[Wording]"]

MAX_NESTING = 50
_NOTHING = "@"
_NOT_WORDS = ("<s>", "</s>", "<eps>")
_TAGS = re.compile(r"(?<=[^\\]);.+")
# A slash only separates alternatives between braces. Elsewhere it is a part of its word.
_TOKEN_OUTSIDE = re.compile(r"\s*([{}]|[^\s{}]+)")
_TOKEN_INSIDE = re.compile(r"\s*([{}/]|[^\s{}/]+)")


def from_text(text: str) -> Wording:
    """Return the wording of `text`, in which no sign has a special meaning."""
    return [text] if text.strip() else []


def parse(text: str, where: str) -> Wording:
    """Read the `text` of a trn or stm line, with its alternatives. `where` is for refusals."""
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


def iter_texts(wording: Wording) -> Iterator[str]:
    """Yield each stretch of text in `wording`, whichever alternative it is in."""
    for part in wording:
        if isinstance(part, str):
            yield part
        else:
            for alternative in part:
                yield from iter_texts(alternative)


def merge_texts(wording: Wording) -> Wording:
    """Join neighbouring texts in `wording`, so that a normaliser sees all the context there is."""
    parts: Wording = []
    words: list[str] = []
    for part in wording:
        if isinstance(part, str) and part:
            words.append(part)
            continue
        parts += from_text(" ".join(words))
        words = []
        parts.append(part if isinstance(part, str) else [merge_texts(each) for each in part])
    return parts + from_text(" ".join(words))


class WordingBuilder:
    """A collector of words and the marks of alternatives, which refuses unpaired marks.

    In each method, `where` is the file and the line that a refusal names.
    """

    def __init__(self) -> None:
        self._wording: Wording = []
        self._open: list[list[Wording]] = []

    @property
    def depth(self) -> int:
        """The number of alternatives that have begun and not ended."""
        return len(self._open)

    def add_word(self, word: str) -> None:
        """Add `word` as sclite writes it, where `word;tag` has a tag and `\\;` is a semicolon."""
        if word == _NOTHING or (self.depth and word in _NOT_WORDS):
            self._current.append("")
        elif word not in _NOT_WORDS:
            self._current.append(_TAGS.sub("", word).replace("\\;", ";"))

    @property
    def is_alternative_empty(self) -> bool:
        """True if an alternative has begun, and has no word yet."""
        return bool(self._open) and not self._current

    def open(self, where: str) -> None:
        """Begin a list of alternatives, for the `{` at `where`."""
        if self.depth == MAX_NESTING:
            raise Refused(f"{where} nests alternatives more than {MAX_NESTING} deep.")
        alternatives: list[Wording] = [[]]
        self._current.append(alternatives)
        self._open.append(alternatives)

    def separate(self, where: str) -> None:
        """Begin the next alternative, for the `/` at `where`."""
        self._require_open(where)
        self._open[-1].append([])

    def close(self, where: str) -> None:
        """End the innermost list of alternatives, for the `}` at `where`."""
        self._require_open(where)
        alternatives = self._open.pop()
        # As in sclite, only `@` offers to leave the words out, and a stray slash does not.
        alternatives[:] = [each for each in alternatives if each] or [[""]]

    def finish(self, where: str) -> Wording:
        """Return the wording, or refuse the line at `where` if alternatives are still open."""
        if self._open:
            raise Refused(
                f"{where} begins alternatives that never end. Add the }} or the <ALT_END>."
            )
        return merge_texts(self._wording)

    @property
    def _current(self) -> Wording:
        return self._open[-1][-1] if self._open else self._wording

    def _require_open(self, where: str) -> None:
        if not self._open:
            raise Refused(
                f"{where} goes on with alternatives that never began. Add the {{ or the "
                "<ALT_BEGIN>."
            )
