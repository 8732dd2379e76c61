"""Kaldi's data directories: `wav.scp` and `text`, and perhaps `segments` and others."""

import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from asr_core.corpora.entry import Entry, length, seconds, side_of
from asr_core.errors import Refused
from asr_core.storage.keyed_lines import keyed_rows, load_table

FILES = ("wav.scp", "text", "segments", "utt2spk")
SIDES = "reco2file_and_channel"
_TABLES = dict(
    zip(("audio", "texts", "segments", "speakers", "sides"), (*FILES, SIDES), strict=True)
)
_IN_AN_ARCHIVE = re.compile(r"(?:ark:)?(.+):(\d+)")


def read_kaldi(folder: Path, needs_text: bool) -> Iterator[Entry]:
    """The files are joined in a database on the disk, so their order and size do not matter."""
    if (folder / "feats.scp").exists() and not (folder / "wav.scp").exists():
        raise Refused(
            f"{folder} has Kaldi's features, which are not ours, and no wav.scp. Add that."
        )
    for name in FILES[: 2 if needs_text else 1]:
        if not (folder / name).is_file():
            raise Refused(
                f"{folder} has no file {name}, so it is not a Kaldi directory. For a folder of "
                "recordings, list them in a CSV file with the columns path and text, and name that."
            )
    with closing(sqlite3.connect("")) as database:
        for table, name in _TABLES.items():
            path = folder / name
            load_table(database, table, keyed_rows(path if path.exists() else None))
        spans = "segments" if (folder / "segments").exists() else "audio"
        untold = f"SELECT id, place FROM {spans} WHERE id NOT IN (SELECT id FROM texts)"
        for name, where in database.execute(untold) if needs_text else ():
            raise Refused(
                f"{where}: {name} has no line in {folder / 'text'}. Add one, with the id alone if "
                "there is no speech."
            )
        source = "texts" if needs_text else spans
        earlier = f"SELECT count(*) FROM {source} WHERE id = this.id AND rowid < this.rowid"
        listed = f"SELECT id, value, place, ({earlier}) FROM {source} AS this ORDER BY rowid"
        for name, text, where, turn in database.execute(listed):
            speaker = _look_up(database, "speakers", name, turn)[0]
            entry = Entry(where, "", text if needs_text else "", name, speaker)
            if needs_text and turn == 0:
                _require_pairs(database, spans, name)
            _add_audio(database, entry, name, turn, is_segment=spans == "segments")
            yield entry


def _lines(database: sqlite3.Connection, table: str, name: str) -> list[tuple[str, str, int]]:
    """Return the value, the place and the number of each line with this id."""
    query = f"SELECT value, place, rowid FROM {table} WHERE id = ? ORDER BY rowid"
    return database.execute(query, (name,)).fetchall()


def _look_up(
    database: sqlite3.Connection, table: str, name: str, turn: int
) -> tuple[str | None, str]:
    """Return the value and the place. Lines with one id belong together in their order."""
    lines = _lines(database, table, name)
    if not lines:
        return None, ""
    return lines[turn if turn < len(lines) else 0][:2]


def _require_pairs(database: sqlite3.Connection, spans: str, name: str) -> None:
    """Refuse an id with different audio, unless it is plain which text belongs to which."""
    sounds = _lines(database, spans, name)
    if len({value for value, _, _ in sounds}) < 2:
        return
    texts = _lines(database, "texts", name)
    # Sorting each file brings the lines of an id together, and in an order of its own.
    may_be_sorted = texts[-1][2] - texts[0][2] == len(texts) - 1
    do_texts_differ = len({value for value, _, _ in texts}) > 1
    if len(texts) != len(sounds) or (may_be_sorted and do_texts_differ):
        raise _ambiguous(name, sounds)


def _ambiguous(name: str, lines: list[tuple[str, str, int]]) -> Refused:
    return Refused(
        f"{lines[0][1]} and {lines[-1][1]} give the id {name} to different audio, and nothing "
        "says which is meant where. Give each an id of its own, in all files of the directory."
    )


def _add_audio(
    database: sqlite3.Connection, entry: Entry, name: str, turn: int, *, is_segment: bool
) -> None:
    if is_segment:
        segment, where = _look_up(database, "segments", name, turn)
        if segment is None:
            entry.unusable = f"{entry.where} has no line in segments"
            return
        if len(fields := segment.split()) not in (3, 4) or not "".join(fields[3:] or "0").isdigit():
            raise Refused(f"{where} must hold an id, a recording, a start and an end.")
        name = unicodedata.normalize("NFC", fields[0])
        entry.start = seconds(fields[1], "start", where)
        to_the_end = re.fullmatch(r"-1([.,]0*)?([eE]\+?0+)?", fields[2])
        end = None if to_the_end else seconds(fields[2], "end", where)
        entry.duration = length(entry.start, end, where)
        entry.channel = int(fields[3]) if fields[3:] else None
        recordings = _lines(database, "audio", name)
        if len({value for value, _, _ in recordings}) > 1:
            raise _ambiguous(name, recordings)
    audio, where = _look_up(database, "audio", name, turn)
    if not audio:
        entry.unusable = f"{name} has no audio in wav.scp"
    elif audio.endswith("|"):
        entry.audio, entry.is_command, entry.where = audio[:-1].strip(), True, where
    else:
        entry.audio = audio[1:-1] if audio[0] == audio[-1] in "\"'" else audio
        if place := _IN_AN_ARCHIVE.fullmatch(entry.audio):
            entry.audio, entry.within = place[1], (int(place[2]), None)
    if entry.channel is None and (side := _look_up(database, "sides", name, turn)[0]):
        channel = side.split()[-1]  # these count from 1
        entry.side = {"1": 0, "2": 1}.get(channel, side_of(channel))
