"""Surveying each recording once, however many utterances are in it and in whatever order."""

import pickle
import sqlite3
import threading
import weakref
from functools import lru_cache
from pathlib import Path

from asr_core import audio
from asr_core.audio import Header, Source, Unreadable
from asr_core.data.prepare import commands

Survey = tuple[Source, Header | Unreadable]
_Within = tuple[int, int | None] | None  # an offset and a size in an archive
_MIN_STORED_SECONDS = 20  # A shorter recording is decoded again once it has left the memory.
_NUM_LOCKS = 256


class SurveyCache:
    """A thread-safe cache of `audio.scan`: recent results in memory, and long ones on the disk.

    Args:
        commands_dir: The folder in which the output of commands is cached.
    """

    def __init__(self, commands_dir: Path) -> None:
        self._commands_dir = commands_dir
        self._get_recent = lru_cache(64)(self._get_stored)
        self._locks = [threading.Lock() for _ in range(_NUM_LOCKS)]
        self._database = sqlite3.connect("", check_same_thread=False)  # a temporary file
        self._database.execute("CREATE TABLE surveys (key TEXT PRIMARY KEY, survey BLOB)")
        self._database_lock = threading.Lock()
        weakref.finalize(self, self._database.close)

    def get(self, path: Path, command: str | None = None, within: _Within = None) -> Survey:
        """Return where a recording's bytes are, and its header or why it cannot be read.

        Args:
            path: The file, or the folder to run `command` in.
            command: A shell command that writes the recording.
            within: Its offset and size, if `path` is an archive. Kaldi's give no size.
        """
        # A thread that wants a recording which another is decoding waits for that result.
        with self._locks[hash((path, command, within)) % _NUM_LOCKS]:
            return self._get_recent(path, command, within)

    def _get_stored(self, path: Path, command: str | None, within: _Within) -> Survey:
        key = ascii((str(path), command, within))
        with self._database_lock:
            query = "SELECT survey FROM surveys WHERE key = ?"
            row = self._database.execute(query, [key]).fetchone()
        if row:
            stored: Survey = pickle.loads(row[0])
            return stored
        source = self._find_source(path.absolute(), command, within)
        if isinstance(source, Unreadable):
            return Source(path.absolute()), source
        header = audio.scan(source)
        if isinstance(header, Header) and header.seconds > _MIN_STORED_SECONDS:
            with self._database_lock:
                row = key, pickle.dumps((source, header))
                self._database.execute("INSERT INTO surveys VALUES (?, ?)", row)
        return source, header

    def _find_source(self, path: Path, command: str | None, within: _Within) -> Source | Unreadable:
        if command:
            output = commands.run_cached(command, path, self._commands_dir)
            return output if isinstance(output, Unreadable) else Source(output)
        if not within:
            return Source(path)
        offset, size = within
        if size is None:
            return _find_in_kaldi_archive(path, offset)
        return Source(path, (offset, size))


def _find_in_kaldi_archive(path: Path, offset: int) -> Source | Unreadable:
    try:
        with Source(path).open() as archive:
            start = archive.read_at(offset, 16)
    except OSError as error:
        return Unreadable.from_error(error, path)
    if start.startswith(b"RIFF"):  # Kaldi stores WAV files.
        return Source(path, (offset, 8 + int.from_bytes(start[4:8], "little")))
    if start.startswith(b"AUDIO") and len(start) == 16:  # ESPnet stores any file, after its size.
        end = 6 + start[5]
        return Source(path, (offset + end, int.from_bytes(start[6:end], "little")))
    return Unreadable(f"{path}: there is no audio at byte {offset}")
