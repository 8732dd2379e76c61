"""Times and channels in tables, where it may take the whole column to understand a cell."""

import logging
import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property

from asr_core.corpora.entry import seconds, side_of
from asr_core.errors import Refused

log = logging.getLogger(__name__)
Cells = Callable[[], Iterator[str]]  # goes through the table anew
_EITHER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # thousands, or thousandths
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_DECIMAL = re.compile(r"([.,])\d+$")
_CHANNEL = re.compile(r"(\d{1,2})(?:[.,]0+)?")


class Times:
    def __init__(self, cells: Cells, *, are_milliseconds: bool) -> None:
        self._cells = cells
        self._are_milliseconds = are_milliseconds
        self._separates_thousands = cache(self._look_at_the_others)

    def read(self, value: object, name: str, where: str) -> float | None:
        cell = str(value or "")
        if grouped := _GROUPED.fullmatch(cell):
            is_grouped = not _EITHER.fullmatch(cell) or self._separates_thousands(grouped[1])
            if is_grouped is None:
                raise Refused(
                    f"{where}: the {name} {cell!r} is ambiguous, as no other time shows whether "
                    f"its comma separates thousands. Write {cell.replace(',', '')} or "
                    f"{cell.replace(',', '.')}."
                )
            cell = cell.replace(grouped[1], "") if is_grouped else cell
        return seconds(cell, name, where)

    def _look_at_the_others(self, mark: str) -> bool | None:
        has_other_decimals = has_whole_numbers = False
        for cell in self._cells():
            has_whole_numbers |= cell.isdecimal() and int(cell) > 0
            if (decimal := _DECIMAL.search(cell)) and not _EITHER.fullmatch(cell):
                grouped = _GROUPED.fullmatch(cell)
                if decimal[1] == mark:
                    return bool(grouped and grouped[1] == mark)
                has_other_decimals |= not (grouped and grouped[1] == decimal[1])
        if has_other_decimals or self._are_milliseconds:
            return True
        return None if has_whole_numbers and mark == "," else False


class Channels:
    """From 0, or A and B, or left and right. Anything else is no channel, but perhaps a station."""

    def __init__(self, cells: Cells, table: str) -> None:
        self._cells, self._table = cells, table

    def read(self, cell: str) -> int | None:
        number = _CHANNEL.fullmatch(cell)
        return int(number[1]) - self._first if number else side_of(cell)

    @cached_property
    def _first(self) -> int:
        numbers = set()
        for number in filter(None, map(_CHANNEL.fullmatch, self._cells())):
            numbers.add(int(number[1]))
            if not numbers <= {1, 2}:
                return 0
        if 2 in numbers:
            log.info(f"{self._table} has a channel 2 and no 0, so its channels count from 1.")
        return int(2 in numbers)
