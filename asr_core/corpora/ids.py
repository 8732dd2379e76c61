"""Giving each utterance an id of its own, and finding those that are listed twice."""

import os
import sqlite3
import unicodedata
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from asr_core.corpora.entry import Entry
from asr_core.errors import Refused


class Ids:
    """Those that have been given. They are kept in `database`, as there may be millions."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, place TEXT, sound TEXT)")

    def claim(self, entry: Entry, audio: Path) -> tuple[str, str | None]:
        """Return the entry's id, and where the same utterance has been before, if it has.

        An id that other audio has already is made longer, with the file's name and its folders.
        """
        channel = entry.side if entry.channel is None else entry.channel
        source = entry.audio if entry.is_command else os.path.normpath(audio)
        if entry.features and not entry.audio:
            source = f"{source} {entry.features['storage_path']} {entry.features['storage_key']}"
        sound = f"{source} {entry.within} {entry.start or 0} {channel}"
        names = _candidates(entry, audio / entry.member if entry.member else audio, channel)
        while True:
            name = "_".join(unicodedata.normalize("NFC", next(names)).split())
            try:
                row = name, entry.where, sound
                self._database.execute("INSERT INTO seen VALUES (?, ?, ?)", row)
                return name, None
            except sqlite3.IntegrityError:
                query = "SELECT place, sound FROM seen WHERE id = ?"
                place, other_sound = self._database.execute(query, (name,)).fetchone()
                if other_sound == sound:
                    return name, place
            except UnicodeEncodeError:
                raise Refused(f"{entry.where} has a name that is not valid Unicode.") from None


def _candidates(entry: Entry, audio: Path, channel: object) -> Iterator[str]:
    """Yield ever longer ids, without an end."""
    if entry.id:
        yield entry.id
    prefix = f"{entry.id}-" if entry.id and entry.id != audio.stem else ""
    offset = f"-{round(1000 * entry.start):08d}" if entry.start else ""
    if entry.id and (entry.is_command or not entry.audio):  # there is no file to name it after
        yield from (f"{entry.id}{offset}-{number}" for number in count(2))
    yield prefix + audio.stem + offset
    if isinstance(channel, int):  # the other side of a call
        offset += f"-channel{channel}"
        yield prefix + audio.stem + offset
    for depth in range(2, len(audio.parts)):
        yield prefix + "-".join([*audio.parts[-depth:-1], audio.stem]) + offset
    yield from (f"{prefix}{audio.stem}{offset}-{number}" for number in count(2))
