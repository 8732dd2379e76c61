"""Times and channels in tables, where it may take the whole column to understand a cell."""

import logging
import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property

from asr_core.corpora.entry import parse_seconds, parse_side
from asr_core.errors import Refused

log = logging.getLogger(__name__)
ReadCells = Callable[[], Iterator[str]]  # Each call goes through the table again.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # thousands, or thousandths
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_CHANNEL = re.compile(r"(\d{1,2})(?:[.,]0+)?")


class TimeParser:
    """A parser for one table's times. `1,200` and `1.200` are decimals, or are refused.

    Args:
        read_cells: Yields all the table's times.
        usual_marks: The decimal marks to expect if no time shows which one the table uses.
    """

    def __init__(self, read_cells: ReadCells, usual_marks: str) -> None:
        self._read_cells = read_cells
        self._usual_marks = usual_marks
        self._is_decimal_mark = cache(self._check_mark)

    def parse(self, value: object, role: str, where: str) -> float | None:
        """Return the number in the cell `value`. Its `role` and `where` it is are for errors."""
        cell = str(value or "")
        ambiguous = _AMBIGUOUS.fullmatch(cell)
        if not ambiguous:
            return parse_seconds(_strip_thousands(cell), role, where)
        mark = ambiguous[1]
        if not self._is_decimal_mark(mark):
            raise Refused(
                f"{where}: the {role} {cell!r} is ambiguous, as its {mark!r} may separate "
                "thousands, and no other time has it as a decimal mark. Write "
                f"{cell.replace(mark, '')} or {cell}0, or save the table without thousands "
                "separators."
            )
        return parse_seconds(cell, role, where)

    def _check_mark(self, mark: str) -> bool:
        is_expected = mark in self._usual_marks
        for cell in self._read_cells():
            if _AMBIGUOUS.fullmatch(cell):
                continue
            if mark in cell:
                return mark in _strip_thousands(cell)
            has_other_mark = "." in cell or "," in cell
            is_integer = cell.isdecimal() and int(cell) > 0
            if has_other_mark or (is_integer and mark == ","):
                is_expected = False
        return is_expected


def _strip_thousands(cell: str) -> str:
    """Remove the separators from a number that has only one reading, such as `1,200.5`."""
    grouped = _GROUPED.fullmatch(cell)
    return cell.replace(grouped[1], "") if grouped else cell


class ChannelParser:
    """A parser for one table's channels: numbers, or A and B, or left and right.

    Args:
        read_cells: Yields all the cells of the channel column.
        table: The table's name, for the log.
    """

    def __init__(self, read_cells: ReadCells, table: str) -> None:
        self._read_cells = read_cells
        self._table = table

    def parse(self, cell: str) -> int | None:
        """Return the channel in `cell`, from 0, or None for anything else, such as a station."""
        number = _CHANNEL.fullmatch(cell)
        return int(number[1]) - self._first_channel if number else parse_side(cell)

    @cached_property
    def _first_channel(self) -> int:
        numbers = set()
        for cell in self._read_cells():
            if number := _CHANNEL.fullmatch(cell):
                numbers.add(int(number[1]))
                if not numbers <= {1, 2}:
                    return 0
        if 2 not in numbers:
            return 0
        log.info(f"{self._table} has a channel 2 and no 0, so its channels count from 1.")
        return 1
