"""Giving each utterance a unique id, and finding those that are listed twice."""

import os
import sqlite3
import unicodedata
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from asr_core.corpora.entry import Entry
from asr_core.errors import Refused


class UniqueIds:
    """The ids that have been assigned so far.

    Args:
        database: The scratch database that holds them, as there may be millions.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, location TEXT, audio TEXT)")

    def assign(self, entry: Entry, audio: Path) -> tuple[str, str | None]:
        """Return an id for `entry`, and the file and line that it repeats, if it is a repeat.

        An id that other audio has already is extended with the name and the folders of `audio`.
        """
        channel = entry.side if entry.channel is None else entry.channel
        source = entry.audio if entry.is_command else os.path.normpath(audio)
        if entry.features and not entry.audio:
            source = f"{source} {entry.features['storage_path']} {entry.features['storage_key']}"
        audio_key = (
            f"{source} {entry.within or entry.cell} {entry.start or entry.samples or 0} {channel}"
        )
        candidates = _generate_ids(entry, audio / entry.member if entry.member else audio, channel)
        while True:
            name = "_".join(unicodedata.normalize("NFC", next(candidates)).split())
            try:
                row = name, entry.where, audio_key
                self._database.execute("INSERT INTO ids VALUES (?, ?, ?)", row)
                return name, None
            except sqlite3.IntegrityError:
                query = "SELECT location, audio FROM ids WHERE id = ?"
                location, other_key = self._database.execute(query, (name,)).fetchone()
                if other_key == audio_key:
                    return name, location
            except UnicodeEncodeError:
                raise Refused(f"{entry.where} has a name that is not valid Unicode.") from None


def _generate_ids(entry: Entry, audio: Path, channel: object) -> Iterator[str]:
    """Yield ever longer ids for the entry, without an end."""
    if entry.id:
        yield entry.id
    prefix = f"{entry.id}-" if entry.id and entry.id != audio.stem else ""
    suffix = f"-{round(1000 * entry.start):08d}" if entry.start else ""
    if entry.id and (entry.is_command or not entry.audio):  # There is no file to name it after.
        yield from (f"{entry.id}{suffix}-{number}" for number in count(2))
    yield prefix + audio.stem + suffix
    if isinstance(channel, int):  # It may be the other side of a call.
        suffix += f"-channel{channel}"
        yield prefix + audio.stem + suffix
    for depth in range(2, len(audio.parts)):
        yield prefix + "-".join([*audio.parts[-depth:-1], audio.stem]) + suffix
    yield from (f"{prefix}{audio.stem}{suffix}-{number}" for number in count(2))
