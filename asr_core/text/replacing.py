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
    """A replacement of whole words and signs, whatever their case. The longest match wins.

    Args:
        pairs: What is written, and what is said for it.
    """

    def __init__(self, pairs: Iterable[Sequence[str]]) -> None:
        self._spoken = {fold_for_matching(written): spoken for written, spoken in pairs}
        self.digest = hashlib.sha256(ascii(sorted(self._spoken.items())).encode()).hexdigest()[:12]
        self._max_tokens: dict[str, int] = {}  # The longest match that begins with each token.
        for written in filter(None, self._spoken):
            first, *rest = _TOKEN.findall(written)
            self._max_tokens[first] = max(self._max_tokens.get(first, 0), 1 + len(rest))

    def __call__(self, text: str) -> tuple[str, list[str]]:
        """Return the new `text`, and what has been replaced in it."""
        tokens = list(_TOKEN.finditer(text))
        result = ""
        replaced = []
        position = 0
        for index, token in enumerate(tokens):
            start = token.start()
            if start < position:
                continue
            max_tokens = self._max_tokens.get(fold_for_matching(token[0]), 0)
            for last in reversed(tokens[index : index + max_tokens]):
                written = fold_for_matching(text[start : last.end()])
                is_hyphen = written == "-" and text[start - 1 : start].isalnum()
                if written in self._spoken and not is_hyphen:
                    result += text[position:start]
                    position = last.end()
                    following = text[position : position + 1]
                    result += _pad(result[-1:], self._spoken[written], following)
                    replaced.append(written)
                    break
        return result + text[position:], replaced


def _pad(before: str, spoken: str, after: str) -> str:
    """Put a space between what is said and a neighbour that it would otherwise run into."""
    if _NEEDS_A_GAP.match(before) and not _IS_UNSPACED.match(spoken):
        spoken = f" {spoken}"
    if _NEEDS_A_GAP.match(after) and not _IS_UNSPACED.match(spoken[-1:]):
        spoken = f"{spoken} "
    return spoken


def fold_for_matching(text: str) -> str:
    """Return `text` in the form in which words are compared."""
    return " ".join(punctuation.simplify(text).replace("\u0130", "i").casefold().split())
