"""The file of `text.replace`: on each line a word or sign, and what is said for it."""

import csv
import re
from collections.abc import Callable
from pathlib import Path

from asr_core.errors import Refused
from asr_core.storage.lines import numbered_lines
from asr_core.text.normalized import tidy
from asr_core.text.replacing import fold_for_matching

_ARROW = re.compile(r"(?<=\S)(?:\s*(?:->|=>|\u2192)|\s+=|:(?=\s))\s*")
_WRITTEN_HEADINGS = {"from", "written", "word", "sign", "symbol", "text", "old", "original", "find"}
_SPOKEN_HEADINGS = {"to", "said", "spoken", "say", "replacement", "new", "replace", "with"}
_MAX_TITLE_LINES = 10
_MAX_LINE_CHARACTERS = 1000
_Split = Callable[[str], list[str]]


def read_pairs(path: Path) -> list[list[str]]:
    """Return [written, spoken] for each line of `path`. An empty second side drops the first."""
    lines = [(number, line) for number, line in numbered_lines(path) if line.strip(" \t,;")]
    for number, line in lines:
        if len(line) > _MAX_LINE_CHARACTERS:
            raise _bad_line(path, number, line)
    split = _choose_splitter([line for _, line in lines])
    rows = [[tidy(cell) for cell in split(line)] for _, line in lines]
    first, columns = _find_header(rows)
    pairs: dict[str, list[str]] = {}
    for (number, line), cells in zip(lines[first:], rows[first:], strict=True):
        if columns:
            cells = [cells[column] for column in columns if column < len(cells)]
        elif "\t" in line and len(cells) > 2:  # Several tabs may line the columns up.
            cells = [cells[0], *filter(None, cells[1:]), ""]
        if len(cells) < 2 or not fold_for_matching(cells[0]) or any(cells[2:]):
            raise _bad_line(path, number, line)
        written, spoken = cells[:2]
        earlier = pairs.setdefault(fold_for_matching(written), [written, spoken])[1]
        if fold_for_matching(earlier) != fold_for_matching(spoken):
            raise Refused(
                f"{path}:{number} replaces {written!r} with {spoken!r}, and an earlier line with "
                f"{earlier!r}. Keep one of the two: text.replace ignores case."
            )
    if not pairs:
        raise Refused(f"{path} has no pairs for text.replace. Write one on each line.")
    return list(pairs.values())


def _find_header(rows: list[list[str]]) -> tuple[int, list[int]]:
    """Return the first row after a header and the header's two columns, or (0, []) without one."""
    for index, cells in enumerate(rows[:_MAX_TITLE_LINES]):
        written = [n for n, cell in enumerate(cells) if cell.lower() in _WRITTEN_HEADINGS]
        spoken = [n for n, cell in enumerate(cells) if cell.lower() in _SPOKEN_HEADINGS]
        if written and spoken:
            return index + 1, [written[0], spoken[0]]
        if sum(map(bool, cells)) > 1:  # This is no title, so the pairs have begun.
            break
    return 0, []


def _choose_splitter(lines: list[str]) -> _Split:
    """Choose what separates the two sides: a tab, or what most lines have, or else a space."""
    tabs = _make_splitter("\t")
    if any("\t" in line.strip() for line in lines):
        return tabs
    splitters = [tabs, lambda line: _ARROW.split(line.strip(), maxsplit=1)]
    splitters += map(_make_splitter, ";,|")
    # In "1,000 one thousand" the comma belongs to the number.
    unambiguous = [line for line in lines if not re.match(r"\d+,\d+ ", line)]

    def count_pairs(split: _Split) -> int:
        return sum(len(cells) > 1 and bool(cells[0]) for cells in map(split, unambiguous))

    best = max(splitters, key=count_pairs)
    if 2 * count_pairs(best) >= len(lines):
        return best
    return lambda line: line.split(maxsplit=1)


def _make_splitter(delimiter: str) -> _Split:
    def split(line: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        # A quote that closes no cell may be the very sign to replace.
        return cells if len(cells) > 1 else line.split(delimiter)

    return split


def _bad_line(path: Path, number: int, line: str) -> Refused:
    return Refused(
        f"{path}:{number} ({line[:60]!r}) is no pair for text.replace. Write a word or sign, a "
        "tab, and what is said for it. The file takes no comments, and more columns only under a "
        "header that names `written` and `said`."
    )
