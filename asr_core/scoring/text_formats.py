"""Lines that begin with an id: Kaldi's `text`, and what `asr transcribe` prints as text."""

import re
from collections.abc import Iterator
from itertools import groupby, islice, pairwise
from pathlib import Path

from asr_core.errors import Refused
from asr_core.scoring.item import Item
from asr_core.scoring.wording import from_text
from asr_core.storage.lines import numbered_lines
from asr_core.storage.suffixes import SUFFIXES

LIVE_ID = "stdin"  # `asr transcribe MODEL -` gives this id to all that it prints.

_SAMPLED_LINES = 200
_WINDOW = re.compile(
    r"(?P<id>[^\t]+)\t(?P<start>\d+\.\d+)\t(?P<end>\d+\.\d+)(?:\t(?P<words>[^\t]*))?"
)
_TWO_CELLS = re.compile(r"[^\t]+\t[^\t]*")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_OTHER_DELIMITERS = ",;|"


def has_windows(path: Path) -> bool:
    """Return whether `path` is what `asr transcribe --times` prints."""
    lines = _sample_lines(path)
    return 2 * sum(bool(_WINDOW.fullmatch(line)) for line in lines) > len(lines)


def has_two_cells(path: Path) -> bool:
    """Return whether each line of `path` is an id, a tab and words.

    A trn line with a tab before its id does not count.
    """
    lines = _sample_lines(path)
    is_trn = all(re.search(r"\t\([^\s()]+\)$", line) for line in lines)
    return not is_trn and all(map(_TWO_CELLS.fullmatch, lines)) and any("\t" in x for x in lines)


def read_windows(path: Path) -> Iterator[Item]:
    """Yield a transcript for each recording in `path`, with its windows joined."""
    for name, group in groupby(_parse_windows(path), lambda window: window.id):
        windows = list(group)
        for earlier, window in pairwise(windows):
            if (window.start or 0) <= (earlier.start or 0):
                raise Refused(f"{window.where} goes back in time. Give {name} once, in its order.")
        yield Item(name, [part for each in windows for part in each.wording], windows[0].where)


def read_text(path: Path) -> Iterator[Item]:
    """Yield the lines of `path`, each an id and its words. Ids before a tab may hold spaces."""
    _refuse_tables(path)
    is_tabbed = _is_tabbed(path)
    live_lines = []
    for where, line in _read_lines(path):
        name, words = _split_line(line, is_tabbed=is_tabbed)
        if name == LIVE_ID:
            live_lines.append(words)
        else:
            yield Item(name, from_text(words), where)
    if live_lines:
        yield Item(LIVE_ID, from_text(" ".join(live_lines)), str(path))


def _split_line(line: str, *, is_tabbed: bool) -> tuple[str, str]:
    head, tab, words = line.partition("\t")
    if is_tabbed and (tab or _names_audio(head)):
        name = head.strip()
        # Quotes are a spreadsheet's if the id has them too, or if they double those inside.
        if _QUOTED.fullmatch(name) or '""' in words:
            words = _unquote(words)
        return _unquote(name), words
    name, *rest = line.split(maxsplit=1)
    return name, "".join(rest)


def _unquote(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _is_tabbed(path: Path) -> bool:
    """Return whether most lines that could be split at a space have a tab after their id."""
    num_tabbed = 0
    num_spaced = 0
    for _, line in _read_lines(path):
        head, tab, words = line.partition("\t")
        if words.strip() or (tab and _names_audio(head)):
            num_tabbed += 1
        elif len(head.split()) > 1 and not _names_audio(head):
            num_spaced += 1
    return num_tabbed > num_spaced


def _names_audio(name: str) -> bool:
    return name.strip().lower().endswith(SUFFIXES)


def _refuse_tables(path: Path) -> None:
    """Refuse a table whose header is missing or unknown. It would give wrong ids or words."""
    evidence = _find_table_evidence([line.strip() for line in _sample_lines(path)])
    if evidence:
        raise Refused(
            f"{path} seems to be a table, as it has {evidence}, but no header gives the meaning of "
            "its columns. Call one `text` and another `path` or `id`, or name those of REF with "
            "--text-column and --audio-column. If it is no table, put one tab after each id."
        )


def _find_table_evidence(lines: list[str]) -> str | None:
    if 2 * sum(len(re.split(r"\t+", line)) > 2 for line in lines) > len(lines):
        return "more than two cells between tabs"
    if any("\t" in line for line in lines):
        are_files = [_names_audio(line.partition("\t")[0]) for line in lines]
        has_header = len(lines) > 1 and all(are_files[1:]) and not are_files[0]
        return f"the line {lines[0][:60]!r} above its files" if has_header else None
    for delimiter in _OTHER_DELIMITERS:
        rows = [line.partition(delimiter) for line in lines if delimiter in line]
        # A file that is called "Smith, Ann" has the id Smith,_Ann.
        cells = [cell for cell, _, rest in rows if not rest.startswith("_")]
        if 2 * sum(len(cell.split()) == 1 or _names_audio(cell) for cell in cells) > len(lines):
            return f"{delimiter!r} after its ids"
    return None


def _parse_windows(path: Path) -> Iterator[Item]:
    for where, line in _read_lines(path):
        match = _WINDOW.fullmatch(line)
        if not match:
            raise Refused(f"{where} must hold an id, a start, an end and words, between tabs.")
        yield Item(match["id"], from_text(match["words"] or ""), where, start=float(match["start"]))


def _sample_lines(path: Path) -> list[str]:
    return [line for _, line in islice(_read_lines(path), _SAMPLED_LINES)]


def _read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the lines that have text. The tab before an empty transcript stays."""
    for number, line in numbered_lines(path):
        text = line.strip()
        if text:
            has_last_tab = "\t" not in text and "\t" in line.lstrip()
            yield f"{path}:{number}", f"{text}\t" if has_last_tab else text
