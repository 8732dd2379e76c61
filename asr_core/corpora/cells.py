"""Splitting a table's lines into cells.

The `csv` module is not used. Transcripts hold quotes that nobody has escaped (Common Voice's do),
and after one of those it silently takes the following rows as part of the same cell.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

_MOST_LINES_IN_A_ROW = 100
_OPENED = re.compile(r' *"[^"]*(?:""[^"]*)*')
Lines = Iterator[tuple[int, str]]


class Cell(NamedTuple):
    raw: str
    inside: str | None  # what its quotes enclose, if it is quoted by the rules

    @property
    def value(self) -> str:
        return (self.raw if self.inside is None else self.inside.replace('""', '"')).strip()


def split_cells(text: str, delimiter: str) -> list[Cell]:
    if '"' not in text:
        return [Cell(raw, None) for raw in text.split(delimiter)]
    cells, position = [], 0
    while position <= len(text):
        match = _cell(delimiter).match(text, position)
        assert match is not None  # even an empty cell is one
        cells.append(Cell(match[0], match[1]))
        position = match.end() + 1
    return cells


def split_rows(
    lines: Lines, delimiter: str, is_row: Callable[[list[Cell]], bool]
) -> Iterator[tuple[int, list[Cell]]]:
    """A quoted cell may run over several lines, but not from one that `is_row` into another."""
    ahead: deque[tuple[int, str]] = deque()
    while line := (ahead.popleft() if ahead else next(lines, None)):
        number, text = line
        cells = split_cells(text, delimiter)
        if any(cell.inside is None and _OPENED.fullmatch(cell.raw) for cell in cells):
            ahead.extend(islice(lines, _MOST_LINES_IN_A_ROW - len(ahead)))
            for count, (_, more) in enumerate(ahead, 1):
                if is_row(cells) and is_row(split_cells(more, delimiter)):
                    break
                text += "\n" + more
                if '"' in more and _is_closed(joined := split_cells(text, delimiter)):
                    cells = joined
                    ahead = deque(islice(ahead, count, None))
                    break
        yield number, cells


def _is_closed(cells: list[Cell]) -> bool:
    bare = [cell.raw for cell in cells if cell.inside is None]
    return not any("\n" in raw or _OPENED.fullmatch(raw) for raw in bare)


@cache
def _cell(delimiter: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    return re.compile(rf' *"([^"]*(?:""[^"]*)*)" *(?={mark}|\Z)|[^{mark}]*')
