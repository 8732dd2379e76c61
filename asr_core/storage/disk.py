"""Coping with a full disk: records wait for space, and any other write fails with a message."""

import logging
import os
import sqlite3
from pathlib import Path

from asr_core.errors import Failed
from asr_core.storage.files import DISK_FULL_ERRNOS

log = logging.getLogger(__name__)


def as_failure(error: BaseException | None, place: object = "the disk") -> Failed | None:
    """Return the failure to report if a full disk has caused `error`, and None otherwise.

    The message names `place` if the error does not name its file.
    """
    if error is None:
        return None
    if isinstance(error, sqlite3.OperationalError) and "disk is full" in str(error):
        return Failed("The disk of temporary files is full. Free some space there, or set TMPDIR.")
    # Native libraries, such as safetensors and torch's stores, give the system's text but no errno.
    for number in DISK_FULL_ERRNOS:
        if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
            where = getattr(error, "filename", None) or place
            return Failed(f"Cannot write to {where}: {os.strerror(number)}. Free some space there.")
    return as_failure(error.__cause__, place)


class Appender:
    """An append-only file whose failures must not end a run.

    Bytes that cannot be written stay in memory, and are tried again with the next write.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pending = bytearray()
        self._has_warned = False

    def write(self, data: bytes) -> None:
        """Append `data`, at once if the disk allows it."""
        self._pending += data
        self.flush()

    def flush(self, *, sync: bool = False) -> None:
        """Try to write the pending bytes, and with `sync` force the file to the disk."""
        if not (self._pending or sync):
            return
        try:
            with self.path.open("ab", buffering=0) as file:
                while self._pending:
                    num_written = file.write(self._pending)
                    del self._pending[:num_written]
                if sync:
                    os.fsync(file.fileno())
        except OSError as error:
            if not self._has_warned:
                # The flag is set first, since the warning may be logged to this very file.
                self._has_warned = True
                log.warning(f"Cannot write to {self.path} ({error.strerror}). Its lines will wait.")

    def close(self) -> None:
        """Make a last attempt to write the pending bytes."""
        self.flush()
