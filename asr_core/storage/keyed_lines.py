"""Kaldi-style files of an id and a value on each line, joined on the disk whatever their size."""

import sqlite3
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from asr_core.storage.lines import read_lines

Row = tuple[str, str, str]  # the id, the value, and the place as file:line


def read_keyed_rows(path: Path | None) -> Iterator[Row]:
    """Yield a row for each line of the file at `path`, and none if that is None."""
    if path is None:
        return
    for where, line in read_lines(path):
        key, *rest = line.split(maxsplit=1)
        yield key, "".join(rest), where


def load_table(
    database: sqlite3.Connection, table: str, rows: Iterable[Row], clean: Callable[[str], str] = str
) -> int:
    """Create a table with the columns `id`, `value` and `place`, and return its number of rows.

    Args:
        database: The database to create it in.
        table: The table's name.
        rows: Its contents. The ids are normalised to NFC, and indexed.
        clean: A function that is applied to each value.
    """
    database.execute(f"CREATE TABLE {table} (id TEXT, value TEXT, place TEXT)")
    cleaned = (
        (unicodedata.normalize("NFC", key), clean(value), where) for key, value, where in rows
    )
    num_rows = database.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", cleaned).rowcount
    database.execute(f"CREATE INDEX by_{table} ON {table} (id)")
    return num_rows
