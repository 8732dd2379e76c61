"""`text.replace`: pairs of a word or sign as it is written, and what is said for it."""

import csv
import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import regex

from asr_core.errors import Refused
from asr_core.lines import numbered_lines
from asr_core.text import punctuation
from asr_core.text.scripts import UNSPACED

_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}--{UNSPACED}]"
# A word with its apostrophes, a number with its decimals, or else a single character.
_TOKEN = regex.compile(rf"(?V1){_LETTER}+(?:(?:['\u2019]|(?<=\d)[.,](?=\d)){_LETTER}+)*|(?=\S)\X")
_NEEDS_A_GAP = regex.compile(rf"(?V1)[{_LETTER}\p{{S}}{punctuation.SPOKEN_SIGNS}]")
_IS_UNSPACED = regex.compile(rf"(?V1){UNSPACED}")
_ARROW = re.compile(r"(?<=\S)(?:\s*(?:->|=>|\u2192)|\s+=|:(?=\s))\s*")
_HEADINGS = {"from", "written", "word", "sign", "symbol", "text", "old", "original", "find"}
_SECOND_HEADINGS = {"to", "said", "spoken", "say", "replacement", "new", "replace", "with"}
_MOST_TOKENS = 20


class Replacer:
    """Replaces whole words and signs, whatever their case. The longest match wins."""

    def __init__(self, pairs: Iterable[Sequence[str]]) -> None:
        self._said = {_folded(written): said for written, said in pairs}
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
            for last in reversed(tokens[index : index + self._longest.get(_folded(token[0]), 0)]):
                written = _folded(text[start : last.end()])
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


def read_pairs(path: Path) -> list[list[str]]:
    """Read a pair from each line. Where nothing is said, the word or sign is dropped."""
    lines = [(number, line) for number, line in numbered_lines(path) if line.strip(" \t,;")]
    split = _splitter([line for _, line in lines])
    pairs: dict[str, list[str]] = {}
    for index, (number, line) in enumerate(lines):
        cells = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in split(line)]
        if not _is_pair(cells) or len(_TOKEN.findall(cells[0])) > _MOST_TOKENS:
            raise Refused(
                f"{path}:{number} ({line[:60]!r}) is no pair for text.replace. Write a word or "
                "sign, a tab, and what is said for it. The file takes no comments."
            )
        written, said = cells[:2]
        if index == 0 and written.lower() in _HEADINGS and said.lower() in _SECOND_HEADINGS:
            continue
        earlier = pairs.setdefault(_folded(written), [written, said])[1]
        if earlier.casefold() != said.casefold():
            raise Refused(
                f"{path}:{number} replaces {written!r} with {said!r}, and an earlier line with "
                f"{earlier!r}. Keep one of the two: text.replace ignores case."
            )
    if not pairs:
        raise Refused(f"{path} has no pairs for text.replace. Write one on each line.")
    return list(pairs.values())


def _splitter(lines: list[str]) -> Callable[[str], list[str]]:
    """Choose what separates the two sides: whatever does so in most lines, or else a space."""
    splitters = [_cells_between("\t"), lambda line: _ARROW.split(line.strip(), maxsplit=1)]
    splitters += map(_cells_between, ";,|")
    # In "1,000 one thousand" the comma belongs to the number.
    telling = [line for line in lines if not re.match(r"\d+,\d+ ", line)]

    def count_pairs(split: Callable[[str], list[str]]) -> int:
        return sum(_is_pair(split(line)) for line in telling)

    best = max(splitters, key=count_pairs)
    if count_pairs(best) and (best is splitters[0] or 2 * count_pairs(best) >= len(lines)):
        return best
    return lambda line: line.split(maxsplit=1)


def _cells_between(delimiter: str) -> Callable[[str], list[str]]:
    def split(line: str) -> list[str]:
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
        if len(cells) == 1:  # a quote that opens no cell may be the very sign to replace
            cells = line.split(delimiter)
        if delimiter == "\t":  # several may line the columns up
            return [cells[0], *filter(str.strip, cells[1:]), *[""] * len(cells[1:2])]
        return cells

    return split


def _is_pair(cells: list[str]) -> bool:
    return len(cells) >= 2 and bool(cells[0].strip()) and not "".join(cells[2:]).strip()


def _set_off(before: str, said: str, after: str) -> str:
    """Put a space between what is said and a neighbour that it would otherwise run into."""
    if _NEEDS_A_GAP.match(before) and not _IS_UNSPACED.match(said):
        said = f" {said}"
    if _NEEDS_A_GAP.match(after) and not _IS_UNSPACED.match(said[-1:]):
        said = f"{said} "
    return said


def _folded(text: str) -> str:
    return " ".join(punctuation.plain(text).replace("\u0130", "i").casefold().split())
