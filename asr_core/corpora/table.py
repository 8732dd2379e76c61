"""CSV and TSV tables with an audio column, and mostly a text column."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from asr_core.corpora.cells import Cell, split_cells, split_rows
from asr_core.corpora.columns import NAMES, TIMES, by_role, plain, units_a_second
from asr_core.corpora.entry import NOTE, AudioAlone, Entry, ReadOptions
from asr_core.corpora.numbers import Channels, Times
from asr_core.corpora.spans import read_span
from asr_core.errors import Refused
from asr_core.storage.lines import numbered_lines
from asr_core.storage.suffixes import SUFFIXES

_NEEDED = ("audio", "text")
_DELIMITERS = "\t;,|"
_MOST_TITLE_LINES = 100
_AUDIO_NAME = re.compile(f".+({'|'.join(map(re.escape, SUFFIXES))})", re.IGNORECASE)
_NAMES_AUDIO = re.compile(rf"{_AUDIO_NAME.pattern}\b", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    columns: dict[str, int]  # by role
    others: dict[str, int]  # by their names as written
    times: dict[str, str]  # the names of the start, the end and the duration, as written

    @property
    def channel(self) -> int | None:
        """Its column, which is among the `others` too."""
        return self.names.index("channel") if "channel" in self.names else None

    def is_row(self, cells: list[Cell]) -> bool:
        """Whether a line can stand alone, with a file's name in place."""
        if len(cells) <= max(self.columns["audio"], self.columns.get("text", 0)):
            return False
        return bool(_AUDIO_NAME.fullmatch(cells[self.columns["audio"]].value))


def has_header(path: Path, options: ReadOptions) -> bool:
    return _find_header(path, options) is not None


def read_table(path: Path, options: ReadOptions) -> Iterator[Entry]:
    if (header := _find_header(path, options)) is None:
        raise _no_header(path, options)

    def cells(*columns: int | None) -> Iterator[str]:
        rows = (values for _, values in _rows(path, header))
        return (row[n] for row in rows for n in columns if n is not None and n < len(row))

    are_milliseconds = units_a_second(header.times.get("start", "")) is not None
    time_cells = partial(cells, *map(header.columns.get, TIMES))
    times = Times(time_cells, are_milliseconds=are_milliseconds)
    channels = Channels(partial(cells, header.channel), str(path))
    for where, values in _rows(path, header):
        yield _entry_or_note(where, values, header, times, channels)


def _rows(path: Path, header: _Header) -> Iterator[tuple[str, list[str]]]:
    lines = islice(numbered_lines(path), header.line, None)
    for number, cells in split_rows(lines, header.delimiter, header.is_row):
        values = _values(cells, header)
        # A header comes again where files have been joined.
        if any(values) and list(map(plain, values)) != header.names:
            yield f"{path}:{number}", values


def _find_header(path: Path, options: ReadOptions) -> _Header | None:
    wanted = {role: NAMES[role].split() for role in _NEEDED}
    for role in _NEEDED:
        if name := getattr(options, f"{role}_column"):
            wanted[role] = [plain(name)]
    if header := next(_headers(path, wanted, _NEEDED), None):
        return header
    if not isinstance(options, AudioAlone):
        return None
    # One name is a header with any delimiter, and a title line may be just such a name.
    headers = _headers(path, wanted, ["audio"])
    return max(headers, key=lambda each: (len(each.names), each.line), default=None)


def _headers(path: Path, wanted: dict[str, list[str]], needed: Sequence[str]) -> Iterator[_Header]:
    has_found = False
    for number, line in islice(numbered_lines(path), _MOST_TITLE_LINES):
        if has_found and _NAMES_AUDIO.search(line):  # the rows have begun
            return
        for delimiter in _DELIMITERS:
            written = [unicodedata.normalize("NFC", x.value) for x in split_cells(line, delimiter)]
            names = list(map(plain, written))
            found = {role: [n for n, x in enumerate(names) if x in wanted[role]] for role in wanted}
            if all(found[role] for role in needed):
                for role in needed:
                    if found[role][1:]:
                        rivals = " and ".join(names[n] for n in found[role])
                        raise Refused(
                            f"{path}:{number}: the columns {rivals} could each hold the {role}. "
                            f"Give one a name of its own, and set data.{role}_column to it."
                        )
                optional = {k: v[0] for k, v in by_role(written).items() if k not in _NEEDED}
                columns = {role: at[0] for role, at in found.items() if at}
                columns |= {role: written.index(name) for role, name in optional.items()}
                times = {role: optional[role] for role in TIMES if role in optional}
                others = {x: n for n, x in enumerate(written) if x and n not in columns.values()}
                has_found = True
                yield _Header(number, delimiter, names, columns, others, times)


def _no_header(path: Path, options: ReadOptions) -> Refused:
    number, line = next((each for each in numbered_lines(path) if each[1].strip()), (1, ""))
    audio, text = options.audio_column or "path", options.text_column or "text"
    columns = (
        f"column {audio}" if isinstance(options, AudioAlone) else f"columns {audio} and {text}"
    )
    return Refused(
        f"{path}:{number} ({line[:60]!r}) is no header with the {columns}, and none follows. Add "
        "one, or name your columns with data.audio_column and data.text_column."
    )


def _values(cells: list[Cell], header: _Header) -> list[str]:
    """With tabs, quotes around a cell that needs none are its own, unless the path has some too."""
    column = header.columns["audio"]
    if header.delimiter != "\t" or (column < len(cells) and cells[column].inside is not None):
        return [cell.value for cell in cells]
    return [x.value if re.search('["\t\n]', x.inside or "") else x.raw.strip() for x in cells]


def _entry_or_note(
    where: str, values: list[str], header: _Header, times: Times, channels: Channels
) -> Entry:
    """A row without words that names no audio, such as a total, must not spoil the table."""
    places = (header.columns.get(role, len(values)) for role in _NEEDED)
    audio, text = ("".join(values[n : n + 1]) for n in places)
    has_no_audio = not _AUDIO_NAME.fullmatch(audio) and "/" not in audio
    may_be_a_note = has_no_audio and not any(map(str.isalpha, text))
    try:
        entry = _entry(where, values, header, times, channels)
    except Refused:
        if not may_be_a_note:
            raise
        why = f"{where} is no utterance: it has no words, and no usable audio or times"
        return Entry(where, audio, None, audio or where, unusable=why, cause=NOTE)
    entry.may_be_a_note = may_be_a_note
    return entry


def _entry(
    where: str, values: list[str], header: _Header, times: Times, channels: Channels
) -> Entry:
    named = max(n for n, name in enumerate(header.names, 1) if name)
    if any(values[named:]):
        raise Refused(
            f"{where} has {len(values)} cells, and the header names {named}. Put quotes around "
            f"a cell that holds {header.delimiter!r}."
        )
    row = {role: values[n] for role, n in header.columns.items() if n < len(values)}
    if not row.get("audio"):
        raise Refused(f"{where} names no audio file. Fill that cell in, or delete the row.")
    others = {key: "".join(values[n : n + 1]) for key, n in header.others.items()}
    timed = others | {name: row.get(role, "") for role, name in header.times.items()}
    start, duration = read_span(timed, header.times, times.read, where)
    name, speaker = row.get("id") or None, row.get("speaker") or None
    entry = Entry(where, row["audio"], row.get("text"), name, speaker, start, duration)
    entry.language = row.get("language") or None
    if header.channel is not None and header.channel < len(values):
        entry.side = channels.read(values[header.channel])
    entry.columns = others
    entry.may_be_cut_out = True
    return entry
