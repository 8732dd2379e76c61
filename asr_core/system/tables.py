"""Tables for a terminal, which are also Markdown."""

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f]")


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` under `header` as a Markdown table. Each cell is shown as `str` gives it."""
    cells = [[_escape(cell) for cell in row] for row in rows]
    return tabulate(cells, [_escape(name) for name in header], "github", disable_numparse=True)


def _escape(cell: object) -> str:
    """Escape bars, which would end the cell, and control characters, which a terminal obeys."""
    text = str(cell).replace("|", "\\|")
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
