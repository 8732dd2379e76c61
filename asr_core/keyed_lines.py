"""Files in which each line is an id and a value, joined on the disk whatever their size."""

import sqlite3
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from asr_core.lines import read_lines


def load_table(
    database: sqlite3.Connection, table: str, path: Path | None, clean: Callable[[str], str] = str
) -> int:
    """Make a table of `id`, `value` and `place` (file:line); return its number of rows."""

    def rows() -> Iterator[tuple[str, str, str]]:
        for where, line in read_lines(path) if path else ():
            name, *rest = line.split(maxsplit=1)
            yield unicodedata.normalize("NFC", name), clean("".join(rest)), where

    database.execute(f"CREATE TABLE {table} (id TEXT, value TEXT, place TEXT)")
    count = database.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", rows()).rowcount
    database.execute(f"CREATE INDEX by_{table} ON {table} (id)")
    return count
