"""CSV and TSV tables with an audio column, and usually a text column."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from asr_core.corpora.cells import Cell, split_cells, split_rows
from asr_core.corpora.columns import (
    NAMES,
    TIME_ROLES,
    group_by_role,
    is_in_milliseconds,
    normalize_name,
)
from asr_core.corpora.entry import NOTE, Entry, ReadOptions, UntranscribedOptions
from asr_core.corpora.numbers import ChannelParser, TimeParser
from asr_core.corpora.spans import read_span
from asr_core.errors import Refused
from asr_core.storage.lines import numbered_lines
from asr_core.storage.suffixes import SUFFIXES

_MAIN_ROLES = ("audio", "text")
_DELIMITERS = "\t;,|"
_MAX_TITLE_LINES = 100
_AUDIO_NAME = re.compile(f".+({'|'.join(map(re.escape, SUFFIXES))})", re.IGNORECASE)
_LINE_WITH_AUDIO = re.compile(rf"{_AUDIO_NAME.pattern}\b", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]  # normalised
    columns: dict[str, int]  # by role
    other_columns: dict[str, int]  # by their names as written
    time_names: dict[str, str]  # of the start, the end and the duration, as written

    @property
    def channel_column(self) -> int | None:
        """The index of the channel's column, which is among the `other_columns` too."""
        return self.names.index("channel") if "channel" in self.names else None

    @property
    def usual_decimal_marks(self) -> str:
        """The decimal marks to expect in a table with this header."""
        if is_in_milliseconds(self.time_names.get("start", "")):
            return ""
        # Spreadsheets separate cells by semicolons where the comma is the decimal mark.
        return ".," if self.delimiter == ";" else "."

    def is_row(self, cells: list[Cell]) -> bool:
        """Return True if a line can stand alone, with a file's name in the audio column."""
        if len(cells) <= max(self.columns["audio"], self.columns.get("text", 0)):
            return False
        return bool(_AUDIO_NAME.fullmatch(cells[self.columns["audio"]].value))


def has_header(path: Path, options: ReadOptions) -> bool:
    """Return True if one of the first lines of `path` names the columns that `options` need."""
    return _find_header(path, options) is not None


def read_table(path: Path, options: ReadOptions) -> Iterator[Entry]:
    """Yield an entry for each row of the table at `path`, whose columns `options` may name."""
    header = _find_header(path, options)
    if header is None:
        raise _missing_header_error(path, options)
    time_columns = [header.columns.get(role) for role in TIME_ROLES]
    times = TimeParser(partial(_read_cells, path, header, time_columns), header.usual_decimal_marks)
    channels = ChannelParser(partial(_read_cells, path, header, [header.channel_column]), str(path))
    for where, values in _read_rows(path, header):
        yield _make_entry_or_note(where, values, header, times, channels)


def _read_rows(path: Path, header: _Header) -> Iterator[tuple[str, list[str]]]:
    lines = islice(numbered_lines(path), header.line, None)
    for number, cells in split_rows(lines, header.delimiter, header.is_row):
        values = _unquote(cells, header)
        # The header comes again where files have been joined.
        if any(values) and list(map(normalize_name, values)) != header.names:
            yield f"{path}:{number}", values


def _read_cells(path: Path, header: _Header, columns: Sequence[int | None]) -> Iterator[str]:
    for _, values in _read_rows(path, header):
        for column in columns:
            yield _get_cell(values, column)


def _get_cell(values: list[str], column: int | None) -> str:
    return values[column] if column is not None and column < len(values) else ""


def _find_header(path: Path, options: ReadOptions) -> _Header | None:
    accepted = {role: NAMES[role].split() for role in _MAIN_ROLES}
    if options.audio_column:
        accepted["audio"] = [normalize_name(options.audio_column)]
    if options.text_column:
        accepted["text"] = [normalize_name(options.text_column)]
    header = next(_find_headers(path, accepted, _MAIN_ROLES), None)
    if header or not isinstance(options, UntranscribedOptions):
        return header
    # One name is a header with any delimiter, and a title line may be just such a name.
    headers = _find_headers(path, accepted, ["audio"])
    return max(headers, key=lambda header: (len(header.names), header.line), default=None)


def _find_headers(
    path: Path, accepted: dict[str, list[str]], required: Sequence[str]
) -> Iterator[_Header]:
    """Yield each reading of a first line that has an `accepted` name for each `required` role."""
    has_found = False
    for number, line in islice(numbered_lines(path), _MAX_TITLE_LINES):
        if has_found and _LINE_WITH_AUDIO.search(line):  # The rows have begun.
            return
        for delimiter in _DELIMITERS:
            cells = split_cells(line, delimiter)
            written = [unicodedata.normalize("NFC", cell.value) for cell in cells]
            names = list(map(normalize_name, written))
            matches = {}
            for role, role_names in accepted.items():
                matches[role] = [index for index, name in enumerate(names) if name in role_names]
            if not all(matches[role] for role in required):
                continue
            for role in required:
                if len(matches[role]) > 1:
                    candidates = " and ".join(names[index] for index in matches[role])
                    raise Refused(
                        f"{path}:{number}: the columns {candidates} could each hold the {role}. "
                        f"Give one a name of its own, and set data.{role}_column to it."
                    )
            has_found = True
            main_columns = {role: indices[0] for role, indices in matches.items() if indices}
            yield _make_header(number, delimiter, written, main_columns)


def _make_header(
    line: int, delimiter: str, written: list[str], main_columns: dict[str, int]
) -> _Header:
    optional = {
        role: names[0] for role, names in group_by_role(written).items() if role not in _MAIN_ROLES
    }
    columns = main_columns | {role: written.index(name) for role, name in optional.items()}
    other_columns = {
        name: index for index, name in enumerate(written) if name and index not in columns.values()
    }
    time_names = {role: optional[role] for role in TIME_ROLES if role in optional}
    return _Header(
        line, delimiter, list(map(normalize_name, written)), columns, other_columns, time_names
    )


def _missing_header_error(path: Path, options: ReadOptions) -> Refused:
    filled = ((number, line) for number, line in numbered_lines(path) if line.strip())
    number, line = next(filled, (1, ""))
    audio = options.audio_column or "path"
    if isinstance(options, UntranscribedOptions):
        columns = f"column {audio}"
    else:
        columns = f"columns {audio} and {options.text_column or 'text'}"
    return Refused(
        f"{path}:{number} ({line[:60]!r}) is no header with the {columns}, and none follows. Add "
        "one, or name your columns with data.audio_column and data.text_column."
    )


def _unquote(cells: list[Cell], header: _Header) -> list[str]:
    """Return the cells' texts.

    In a TSV, quotes around a cell that needs none belong to its text, unless the path has some too.
    """
    column = header.columns["audio"]
    if header.delimiter != "\t" or (column < len(cells) and cells[column].inside is not None):
        return [cell.value for cell in cells]
    return [
        cell.value if re.search('["\t\n]', cell.inside or "") else cell.raw.strip()
        for cell in cells
    ]


def _make_entry_or_note(
    where: str, values: list[str], header: _Header, times: TimeParser, channels: ChannelParser
) -> Entry:
    """Return a row's entry. A row without words or audio, such as a total, is never an error."""
    audio = _get_cell(values, header.columns["audio"])
    text = _get_cell(values, header.columns.get("text"))
    has_no_audio = not _AUDIO_NAME.fullmatch(audio) and "/" not in audio
    may_be_a_note = has_no_audio and not any(map(str.isalpha, text))
    try:
        entry = _make_entry(where, values, header, times, channels)
    except Refused:
        if not may_be_a_note:
            raise
        reason = f"{where} is no utterance: it has no words, and no usable audio or times"
        return Entry(where, audio, None, audio or where, unusable=reason, cause=NOTE)
    entry.may_be_a_note = may_be_a_note
    return entry


def _make_entry(
    where: str, values: list[str], header: _Header, times: TimeParser, channels: ChannelParser
) -> Entry:
    width = max(number for number, name in enumerate(header.names, 1) if name)
    if any(values[width:]):
        raise Refused(
            f"{where} has {len(values)} cells, and the header names {width}. Put quotes around "
            f"a cell that holds {header.delimiter!r}."
        )
    row = {role: values[index] for role, index in header.columns.items() if index < len(values)}
    if not row.get("audio"):
        raise Refused(f"{where} names no audio file. Fill that cell in, or delete the row.")
    others = {name: _get_cell(values, index) for name, index in header.other_columns.items()}
    time_cells = {name: row.get(role, "") for role, name in header.time_names.items()}
    start, duration = read_span(others | time_cells, header.time_names, times.parse, where)
    return Entry(
        where,
        row["audio"],
        row.get("text"),
        id=row.get("id") or None,
        speaker=row.get("speaker") or None,
        start=start,
        duration=duration,
        language=row.get("language") or None,
        columns=others,
        side=channels.parse(_get_cell(values, header.channel_column)),
        may_be_precut=True,
    )
