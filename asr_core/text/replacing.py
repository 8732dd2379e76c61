"""Replacing words and signs with what is said for them."""

import hashlib
from collections.abc import Iterable, Sequence

import regex

from asr_core.text import punctuation
from asr_core.text.scripts import UNSPACED

_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}--{UNSPACED}]"
# A word with its apostrophes, a number with its decimals, or else a single character.
_TOKEN = regex.compile(rf"(?V1){_LETTER}+(?:(?:['\u2019]|(?<=\d)[.,](?=\d)){_LETTER}+)*|(?=\S)\X")
_NEEDS_A_GAP = regex.compile(rf"(?V1)[{_LETTER}\p{{S}}{punctuation.SPOKEN_SIGNS}]")
_IS_UNSPACED = regex.compile(rf"(?V1){UNSPACED}")


class Replacer:
    """Replaces whole words and signs, whatever their case. The longest match wins."""

    def __init__(self, pairs: Iterable[Sequence[str]]) -> None:
        self._said = {folded(written): said for written, said in pairs}
        self.digest = hashlib.sha256(ascii(sorted(self._said.items())).encode()).hexdigest()[:12]
        self._longest: dict[str, int] = {}  # in tokens, by the first token
        for written in filter(None, self._said):
            first, *rest = _TOKEN.findall(written)
            self._longest[first] = max(self._longest.get(first, 0), 1 + len(rest))

    def __call__(self, text: str) -> tuple[str, list[str]]:
        """Return the new text, and what has been replaced in it."""
        tokens = list(_TOKEN.finditer(text))
        result = ""
        replaced = []
        position = 0
        for index, token in enumerate(tokens):
            start = token.start()
            if start < position:
                continue
            for last in reversed(tokens[index : index + self._longest.get(folded(token[0]), 0)]):
                written = folded(text[start : last.end()])
                is_hyphen = written == "-" and text[start - 1 : start].isalnum()
                if written in self._said and not is_hyphen:
                    result += text[position:start]
                    position = last.end()
                    result += _set_off(
                        result[-1:], self._said[written], text[position : position + 1]
                    )
                    replaced.append(written)
                    break
        return result + text[position:], replaced


def _set_off(before: str, said: str, after: str) -> str:
    """Put a space between what is said and a neighbour that it would otherwise run into."""
    if _NEEDS_A_GAP.match(before) and not _IS_UNSPACED.match(said):
        said = f" {said}"
    if _NEEDS_A_GAP.match(after) and not _IS_UNSPACED.match(said[-1:]):
        said = f"{said} "
    return said


def folded(text: str) -> str:
    """Return the form in which words are compared."""
    return " ".join(punctuation.plain(text).replace("\u0130", "i").casefold().split())
