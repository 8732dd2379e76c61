"""References that allow several wordings, in sclite's notation: `{ OK / OKAY / @ }`."""

import re

from asr_core.scoring.rates import Rate

_CHOICE = re.compile(r"\{([^{}]*/[^{}]*)\}")
_NOTHING = "@"
_Cell = tuple[int, tuple[str, ...]]  # the fewest errors up to here, and the wordings that give them


def closest(reference: str, hypothesis: str, rate: Rate) -> str:
    """The wording with the fewest errors; of equals, the one that comes first."""
    stretches, heard = _CHOICE.split(reference), rate.split(hypothesis)
    if len(stretches) == 1:
        return reference
    row: list[_Cell] = [(count, ()) for count in range(len(heard) + 1)]
    for number, stretch in enumerate(stretches):
        wordings = stretch.split("/") if number % 2 else [stretch]
        rows = [_advance(row, "" if x.strip() == _NOTHING else x, heard, rate) for x in wordings]
        row = [min(cells, key=_errors) for cells in zip(*rows, strict=True)]
    return " ".join(" ".join(row[-1][1]).split())


def _advance(row: list[_Cell], wording: str, heard: list[str], rate: Rate) -> list[_Cell]:
    """The next rows of an edit distance."""
    row = [(errors, (*chosen, wording)) for errors, chosen in row]
    for said in rate.split(wording):
        above, row = row, [(row[0][0] + 1, row[0][1])]
        for word, diagonal, up in zip(heard, above, above[1:], strict=False):
            steps = [(diagonal, word != said), (up, 1), (row[-1], 1)]
            row.append(min(((cell[0] + cost, cell[1]) for cell, cost in steps), key=_errors))
    return row


def _errors(cell: _Cell) -> int:
    return cell[0]
