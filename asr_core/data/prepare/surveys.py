"""Looking at each recording once, however many utterances are in it and in whatever order."""

import pickle
import sqlite3
import threading
import weakref
from functools import lru_cache
from pathlib import Path

from asr_core import audio
from asr_core.audio import Header, Source, Unreadable
from asr_core.data.prepare import commands

Found = tuple[Source, Header | Unreadable]
_Within = tuple[int, int | None] | None
_KEPT_SECONDS = 20  # a shorter recording is decoded again, if it has left the cache in memory
_LOCKS = 256


class Surveys:
    """For several threads. The output of commands is kept in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._recent = lru_cache(64)(self._recalled)
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self._database = sqlite3.connect("", check_same_thread=False)  # on the disk
        self._database.execute("CREATE TABLE found (key TEXT PRIMARY KEY, found BLOB)")
        self._database_lock = threading.Lock()
        weakref.finalize(self, self._database.close)

    def __call__(self, path: Path, command: str | None = None, within: _Within = None) -> Found:
        with self._locks[hash((path, command, within)) % _LOCKS]:
            return self._recent(path, command, within)

    def _recalled(self, path: Path, command: str | None, within: _Within) -> Found:
        key = ascii((str(path), command, within))
        with self._database_lock:
            row = self._database.execute("SELECT found FROM found WHERE key = ?", [key]).fetchone()
        found: Found = pickle.loads(row[0]) if row else self._look(path.absolute(), command, within)
        if not row and isinstance(found[1], Header) and found[1].seconds > _KEPT_SECONDS:
            with self._database_lock:
                self._database.execute(
                    "INSERT INTO found VALUES (?, ?)", (key, pickle.dumps(found))
                )
        return found

    def _look(self, path: Path, command: str | None, within: _Within) -> Found:
        source: Source | Unreadable = Source(path)
        if command:
            output = commands.output_of(command, path, self._folder)
            source = output if isinstance(output, Unreadable) else Source(output)
        elif within:
            offset, size = within
            source = (
                _in_a_kaldi_archive(path, offset) if size is None else Source(path, (offset, size))
            )
        if isinstance(source, Unreadable):
            return Source(path), source
        return source, audio.survey(source)


def _in_a_kaldi_archive(path: Path, offset: int) -> Source | Unreadable:
    """Kaldi stores WAV files. ESPnet stores any file after the word AUDIO and its size."""
    try:
        with Source(path).open() as archive:
            start = archive.at(offset, 16)
    except OSError as error:
        return Unreadable.of(error, path)
    if start.startswith(b"RIFF"):
        return Source(path, (offset, 8 + int.from_bytes(start[4:8], "little")))
    if start.startswith(b"AUDIO") and len(start) == 16:
        end = 6 + start[5]
        return Source(path, (offset + end, int.from_bytes(start[6:end], "little")))
    return Unreadable(f"{path}: there is no audio at byte {offset}")
