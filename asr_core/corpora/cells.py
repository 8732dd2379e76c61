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

_MAX_LINES_PER_ROW = 100
_OPEN_QUOTE = re.compile(r' *"[^"]*(?:""[^"]*)*')


class Cell(NamedTuple):
    """A cell of a table, before it is known whether its quotes belong to its text."""

    raw: str
    inside: str | None  # what its quotes enclose, if it is quoted by CSV's rules

    @property
    def value(self) -> str:
        """The cell's text, without CSV's quoting and without spaces around it."""
        text = self.raw if self.inside is None else self.inside.replace('""', '"')
        return text.strip()


def split_cells(text: str, delimiter: str) -> list[Cell]:
    """Split `text` at each `delimiter` that is not within a properly quoted cell."""
    if '"' not in text:
        return [Cell(raw, None) for raw in text.split(delimiter)]
    cells = []
    position = 0
    while position <= len(text):
        match = _cell_pattern(delimiter).match(text, position)
        assert match is not None  # The pattern also matches an empty cell.
        cells.append(Cell(match[0], match[1]))
        position = match.end() + 1
    return cells


def split_rows(
    lines: Iterator[tuple[int, str]], delimiter: str, is_row: Callable[[list[Cell]], bool]
) -> Iterator[tuple[int, list[Cell]]]:
    """Yield the number of each row's first line, and its cells. A quoted cell may span lines.

    Args:
        lines: The table's lines, each after its number.
        delimiter: The character between two cells.
        is_row: Tells whether a line's cells make a row by themselves. A quote never runs from
            one such line into another.
    """
    lookahead: deque[tuple[int, str]] = deque()
    while line := (lookahead.popleft() if lookahead else next(lines, None)):
        number, text = line
        cells = split_cells(text, delimiter)
        if any(cell.inside is None and _OPEN_QUOTE.fullmatch(cell.raw) for cell in cells):
            lookahead.extend(islice(lines, _MAX_LINES_PER_ROW - len(lookahead)))
            for count, (_, next_text) in enumerate(lookahead, 1):
                if is_row(cells) and is_row(split_cells(next_text, delimiter)):
                    break
                text += "\n" + next_text
                if '"' not in next_text:
                    continue
                joined = split_cells(text, delimiter)
                if _are_quotes_closed(joined):
                    cells = joined
                    lookahead = deque(islice(lookahead, count, None))
                    break
        yield number, cells


def _are_quotes_closed(cells: list[Cell]) -> bool:
    unquoted = [cell.raw for cell in cells if cell.inside is None]
    return not any("\n" in raw or _OPEN_QUOTE.fullmatch(raw) for raw in unquoted)


@cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    escaped = re.escape(delimiter)
    return re.compile(rf' *"([^"]*(?:""[^"]*)*)" *(?={escaped}|\Z)|[^{escaped}]*')
