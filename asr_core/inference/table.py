"""Writing utterances as a table that `data.train` reads."""

import csv
import io
from collections.abc import Mapping, Sequence

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def as_csv(columns: Sequence[str], rows: Sequence[Mapping[str, str | float]]) -> str:
    """Return the CSV text of `rows`, under a header of `columns`. A missing cell is empty."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_format_cell, columns))
    for row in rows:
        writer.writerow(_format_cell(row.get(name, "")) for name in columns)
    return text.getvalue()


def _format_cell(value: str | float) -> str:
    """Format a number, or put a space before a text that looks like a formula.

    A spreadsheet runs no cell that begins with a space, and the corpus reader strips that.
    """
    if not isinstance(value, str):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    return f" {value}" if value.startswith(_FORMULA_PREFIXES) else value
