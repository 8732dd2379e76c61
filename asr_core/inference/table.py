"""Writing utterances as a table that `data.train` reads."""

import csv
import io
from collections.abc import Mapping, Sequence

_BEGINS_A_FORMULA = ("=", "+", "-", "@")


def as_csv(columns: Sequence[str], rows: Sequence[Mapping[str, str | float]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name, "")) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: str | float) -> str:
    """A spreadsheet runs no cell that begins with a space, and our reader strips that."""
    if not isinstance(value, str):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    return f" {value}" if value.startswith(_BEGINS_A_FORMULA) else value
