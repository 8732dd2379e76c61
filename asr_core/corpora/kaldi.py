"""Kaldi's data directories: `wav.scp` and `text`, and perhaps `segments` and others."""

import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from asr_core.corpora.entry import Entry, duration_between, parse_seconds, parse_side
from asr_core.errors import Refused
from asr_core.storage.keyed_lines import load_table, read_keyed_rows

FILES = ("wav.scp", "text", "segments", "utt2spk")
SIDES = "reco2file_and_channel"
_TABLES = {
    "audio": "wav.scp",
    "texts": "text",
    "segments": "segments",
    "speakers": "utt2spk",
    "sides": SIDES,
}
_ARCHIVE_OFFSET = re.compile(r"(?:ark:)?(.+):(\d+)")
_MINUS_ONE = re.compile(r"-1([.,]0*)?([eE]\+?0+)?")


class _Line(NamedTuple):
    value: str  # what follows the id
    where: str
    number: int


def read_kaldi(folder: Path, needs_text: bool) -> Iterator[Entry]:
    """Yield the entries of the directory `folder`. Without `needs_text` their texts are empty.

    The files are joined in a database on the disk, so their order and size do not matter.
    """
    for name in ["wav.scp", "text"] if needs_text else ["wav.scp"]:
        if not (folder / name).is_file():
            raise Refused(f"{folder} seems to be a Kaldi directory, and has no {name}. Add that.")
    with closing(sqlite3.connect("")) as database:
        for table, name in _TABLES.items():
            path = folder / name
            load_table(database, table, read_keyed_rows(path if path.exists() else None))
        utterances = "segments" if (folder / "segments").exists() else "audio"
        if needs_text:
            _require_texts(database, utterances, folder)
        source = "texts" if needs_text else utterances
        earlier = f"SELECT count(*) FROM {source} WHERE id = this.id AND rowid < this.rowid"
        query = f"SELECT id, value, place, ({earlier}) FROM {source} AS this ORDER BY rowid"
        for name, text, where, occurrence in database.execute(query):
            speaker = _find_line(database, "speakers", name, occurrence)
            entry = Entry(where, "", text if needs_text else "", name)
            entry.speaker = speaker.value if speaker else None
            if needs_text and occurrence == 0:
                _require_pairing(database, utterances, name)
            recording = name
            if utterances == "segments":
                recording = _add_segment(database, entry, name, occurrence)
            if recording is not None:
                _add_audio(database, entry, recording, occurrence)
            yield entry


def _require_texts(database: sqlite3.Connection, utterances: str, folder: Path) -> None:
    query = f"SELECT id, place FROM {utterances} WHERE id NOT IN (SELECT id FROM texts)"
    untranscribed = database.execute(query).fetchone()
    if untranscribed:
        name, where = untranscribed
        raise Refused(
            f"{where}: {name} has no line in {folder / 'text'}. Add one, with the id alone if "
            "there is no speech."
        )


def _require_pairing(database: sqlite3.Connection, utterances: str, name: str) -> None:
    """Refuse an id with different audio, unless it is clear which text belongs to which."""
    audio = _find_lines(database, utterances, name)
    if not _have_different_values(audio):
        return
    texts = _find_lines(database, "texts", name)
    # Sorting brings the lines of an id together, in an order that differs from file to file.
    may_be_sorted = texts[-1].number - texts[0].number == len(texts) - 1
    if len(texts) != len(audio) or (may_be_sorted and _have_different_values(texts)):
        raise _ambiguous_id_error(name, audio)


def _find_lines(database: sqlite3.Connection, table: str, name: str) -> list[_Line]:
    query = f"SELECT value, place, rowid FROM {table} WHERE id = ? ORDER BY rowid"
    return [_Line(*row) for row in database.execute(query, (name,))]


def _find_line(
    database: sqlite3.Connection, table: str, name: str, occurrence: int
) -> _Line | None:
    """Return an id's line. If the id is repeated, its lines in all files pair up in order."""
    lines = _find_lines(database, table, name)
    if not lines:
        return None
    return lines[occurrence] if occurrence < len(lines) else lines[0]


def _have_different_values(lines: list[_Line]) -> bool:
    return len({line.value for line in lines}) > 1


def _ambiguous_id_error(name: str, lines: list[_Line]) -> Refused:
    return Refused(
        f"{lines[0].where} and {lines[-1].where} give the id {name} to different audio, and "
        "nothing says which is meant where. Give each an id of its own, in all files of the "
        "directory."
    )


def _add_segment(
    database: sqlite3.Connection, entry: Entry, name: str, occurrence: int
) -> str | None:
    """Fill in the entry's times and channel, and return its recording's id, if it has a segment."""
    line = _find_line(database, "segments", name, occurrence)
    if line is None:
        entry.unusable = f"{entry.where} has no line in segments"
        return None
    fields = line.value.split()
    has_channel = len(fields) == 4 and fields[3].isdigit()
    if len(fields) != 3 and not has_channel:
        raise Refused(f"{line.where} must hold an id, a recording, a start and an end.")
    recording = unicodedata.normalize("NFC", fields[0])
    entry.start = parse_seconds(fields[1], "start", line.where)
    if not _MINUS_ONE.fullmatch(fields[2]):  # An end of -1 is the end of the recording.
        end = parse_seconds(fields[2], "end", line.where)
        entry.duration = duration_between(entry.start, end, line.where)
    if has_channel:
        entry.channel = int(fields[3])
    audio = _find_lines(database, "audio", recording)
    if _have_different_values(audio):
        raise _ambiguous_id_error(recording, audio)
    return recording


def _add_audio(database: sqlite3.Connection, entry: Entry, recording: str, occurrence: int) -> None:
    line = _find_line(database, "audio", recording, occurrence)
    if line is None or not line.value:
        entry.unusable = f"{recording} has no audio in wav.scp"
    elif line.value.endswith("|"):
        entry.audio = line.value[:-1].strip()
        entry.is_command = True
        entry.where = line.where
    else:
        is_quoted = line.value[0] in "\"'" and line.value[-1] == line.value[0]
        entry.audio = line.value[1:-1] if is_quoted else line.value
        if match := _ARCHIVE_OFFSET.fullmatch(entry.audio):
            entry.audio = match[1]
            entry.within = int(match[2]), None
    if entry.channel is None:
        side = _find_line(database, "sides", recording, occurrence)
        if side and side.value:
            channel = side.value.split()[-1]
            entry.side = {"1": 0, "2": 1}.get(channel, parse_side(channel))  # These count from 1.
