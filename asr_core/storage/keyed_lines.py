"""Files in which each line is an id and a value, joined on the disk whatever their size."""

import sqlite3
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from asr_core.storage.lines import read_lines

Row = tuple[str, str, str]  # the id, the value, and the place: file:line


def keyed_rows(path: Path | None) -> Iterator[Row]:
    for where, line in read_lines(path) if path else ():
        name, *rest = line.split(maxsplit=1)
        yield name, "".join(rest), where


def load_table(
    database: sqlite3.Connection, table: str, rows: Iterable[Row], clean: Callable[[str], str] = str
) -> int:
    """Make a table of `id`, `value` and `place`; return its number of rows."""
    database.execute(f"CREATE TABLE {table} (id TEXT, value TEXT, place TEXT)")
    cleaned = ((unicodedata.normalize("NFC", name), clean(x), where) for name, x, where in rows)
    count = database.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", cleaned).rowcount
    database.execute(f"CREATE INDEX by_{table} ON {table} (id)")
    return count
