"""A full disk. Records wait until it has room again, and any other write ends in one sentence."""

import errno
import logging
import os
import sqlite3
from pathlib import Path

from asr_core.errors import Failed

log = logging.getLogger(__name__)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def as_failure(error: BaseException | None, place: object = "the disk") -> Failed | None:
    """What to tell a person, if `error` comes of a full disk. It may not name its file."""
    if error is None:
        return None
    if isinstance(error, sqlite3.OperationalError) and "disk is full" in str(error):
        return Failed("The disk of temporary files is full. Free some space there, or set TMPDIR.")
    # Native libraries, such as safetensors and torch's stores, keep only the system's words.
    for number in _FULL:
        if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
            where = getattr(error, "filename", None) or place
            return Failed(f"Cannot write to {where}: {os.strerror(number)}. Free some space there.")
    return as_failure(error.__cause__, place)


class Appender:
    """Adds to a file that a run can do without. What it cannot write, it tries again later."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting, self._has_warned = bytearray(), False

    def write(self, data: bytes) -> None:
        self._waiting += data
        self.flush()

    def flush(self, *, sync: bool = False) -> None:
        if not (self._waiting or sync):
            return
        try:
            with self.path.open("ab", buffering=0) as file:
                while self._waiting:
                    del self._waiting[: file.write(self._waiting)]
                if sync:
                    os.fsync(file.fileno())
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True  # first, since the warning may come back to this file
                log.warning(f"Cannot write to {self.path} ({error.strerror}). Its lines will wait.")

    def close(self) -> None:
        self.flush()
