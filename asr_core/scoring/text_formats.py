"""Lines that begin with an id: Kaldi's `text`, and what `asr transcribe` prints as text."""

import re
from collections.abc import Iterator
from itertools import groupby, islice, pairwise
from pathlib import Path

from asr_core.audio import SUFFIXES
from asr_core.errors import Refused
from asr_core.lines import numbered_lines
from asr_core.scoring.item import Item
from asr_core.scoring.wording import plain

LIVE_ID = "stdin"  # `asr transcribe MODEL -` gives this id to all that it prints.

_SAMPLED_LINES = 200
_WINDOW = re.compile(
    r"(?P<id>[^\t]+)\t(?P<start>\d+\.\d+)\t(?P<end>\d+\.\d+)(?:\t(?P<words>[^\t]*))?"
)
_TWO_CELLS = re.compile(r"[^\t]+\t[^\t]*")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_OTHER_DELIMITERS = ",;|"


def has_windows(path: Path) -> bool:
    """Whether the file is what `asr transcribe --times` prints."""
    lines = _sample(path)
    return 2 * sum(bool(_WINDOW.fullmatch(line)) for line in lines) > len(lines)


def has_two_cells(path: Path) -> bool:
    """Whether each line is an id, a tab and words, and not a trn line with a tab before its id."""
    lines = _sample(path)
    is_trn = all(re.search(r"\t\([^\s()]+\)$", line) for line in lines)
    return not is_trn and all(map(_TWO_CELLS.fullmatch, lines)) and any("\t" in x for x in lines)


def read_windows(path: Path) -> Iterator[Item]:
    """Join the windows of each recording."""
    for name, group in groupby(_windows(path), lambda window: window.id):
        windows = list(group)
        for earlier, window in pairwise(windows):
            if (window.start or 0) <= (earlier.start or 0):
                raise Refused(f"{window.where} goes back in time. Give {name} once, in its order.")
        yield Item(name, [part for each in windows for part in each.wording], windows[0].where)


def read_text(path: Path) -> Iterator[Item]:
    """Read lines of an id and its words. Where a tab follows the ids, they may hold spaces."""
    _refuse_tables(path)
    is_tabbed = _is_tabbed(path)
    live_lines = []
    for where, line in _lines(path):
        name, words = _split(line, is_tabbed=is_tabbed)
        if name == LIVE_ID:
            live_lines.append(words)
        else:
            yield Item(name, plain(words), where)
    if live_lines:
        yield Item(LIVE_ID, plain(" ".join(live_lines)), str(path))


def _split(line: str, *, is_tabbed: bool) -> tuple[str, str]:
    head, tab, words = line.partition("\t")
    if is_tabbed and (tab or _names_audio(head)):
        return _unquoted(head.strip()), words
    name, *rest = line.split(maxsplit=1)
    return name, "".join(rest)


def _unquoted(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _is_tabbed(path: Path) -> bool:
    """Whether most lines that could be split at a space have a tab after their id."""
    num_tabbed = 0
    num_spaced = 0
    for _, line in _lines(path):
        head, tab, words = line.partition("\t")
        if words.strip() or (tab and _names_audio(head)):
            num_tabbed += 1
        elif len(head.split()) > 1 and not _names_audio(head):
            num_spaced += 1
    return num_tabbed > num_spaced


def _names_audio(name: str) -> bool:
    return name.strip().lower().endswith(SUFFIXES)


def _refuse_tables(path: Path) -> None:
    """A table whose header is missing or unknown would give wrong ids, or cells as words."""
    lines = [line.strip() for line in _sample(path)]
    cause = None
    if 2 * sum(len(re.split(r"\t+", line)) > 2 for line in lines) > len(lines):
        cause = "has more than two cells between tabs"
    for delimiter in _OTHER_DELIMITERS:
        first_cells = (line.split(delimiter)[0] for line in lines if delimiter in line)
        has_tabs = any("\t" in line for line in lines)
        num_ids = sum(len(cell.split()) == 1 or _names_audio(cell) for cell in first_cells)
        if not has_tabs and 2 * num_ids > len(lines):
            cause = f"has {delimiter!r} after its ids"
    if cause:
        raise Refused(
            f"{path} {cause}, so it is a table, but no header names its columns. Call one `text`, "
            "and another `path` or `id`; or name those of REF with --text-column and "
            "--audio-column."
        )


def _windows(path: Path) -> Iterator[Item]:
    for where, line in _lines(path):
        match = _WINDOW.fullmatch(line)
        if not match:
            raise Refused(f"{where} must hold an id, a start, an end and words, between tabs.")
        yield Item(match["id"], plain(match["words"] or ""), where, start=float(match["start"]))


def _sample(path: Path) -> list[str]:
    return [line for _, line in islice(_lines(path), _SAMPLED_LINES)]


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the lines that have text. The tab before an empty transcript stays."""
    for number, line in numbered_lines(path):
        text = line.strip()
        if text:
            has_last_tab = "\t" not in text and "\t" in line.lstrip()
            yield f"{path}:{number}", f"{text}\t" if has_last_tab else text
