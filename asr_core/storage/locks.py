"""Locks between processes, on any hosts, that never outlive their holder.

The system frees a `flock` when its holder dies. A file system without that gets a lease instead:
a file that its holder keeps touching, and that others take over once that has ceased.
"""

import errno
import fcntl
import logging
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from asr_core.errors import Refused, Stopped

log = logging.getLogger(__name__)
LEASE_SECONDS = 60.0
_BEATS = 30  # in the time of a lease
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # the kernel's own ENOTSUPP
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 1, 300


class Busy(Exception):
    """A live process holds the lock."""


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lease = path.with_name(f"{path.name}.lease")
        self._held: filelock.BaseFileLock | None = None

    def __enter__(self) -> "Lock":
        return self if self._held else self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self, timeout: float = math.inf) -> "Lock":
        """Raises `Busy` after `timeout`. A lease with no sign of life is waited out even so."""
        lock, started = self._open(), time.monotonic()
        is_lease, notice = lock.lock_file != str(self.path), _FIRST_NOTICE_SECONDS
        beat, is_alive, since = self._last_beat(), not is_lease, started
        while not _take(lock):
            now = time.monotonic()
            # A lease that has gone, perhaps as this very try has broken it, is no sign of life.
            if is_lease and (newer := self._last_beat()) not in (beat, None):
                beat, is_alive, since = newer, True, now
            elif is_lease and now - since > 1.5 * LEASE_SECONDS:
                self._lease.unlink(missing_ok=True)  # so damaged that filelock will not take it
            if is_alive and now - started >= timeout:
                raise Busy(str(self.path))
            if now - started >= notice:
                notice += _NOTICE_SECONDS
                dead = f" If that has died, it lapses in {LEASE_SECONDS:g} s." if is_lease else ""
                log.info(f"Waiting for the lock {lock.lock_file} of another process.{dead}")
            time.sleep(0.05)
        self._held = lock
        return self

    def release(self) -> None:
        if self._held is not None:
            self._held.release()
            self._held = None

    def is_held(self) -> bool:
        """At a glance. For a lease that trusts the hosts' clocks, which `acquire` does not."""
        lock = self._open()
        if _take(lock):
            lock.release()
            return False
        is_lease = lock.lock_file != str(self.path)
        return not is_lease or time.time() - (self._last_beat() or 0) < LEASE_SECONDS

    def _open(self) -> filelock.BaseFileLock:
        if self._has_flock():
            return filelock.FileLock(self.path)
        if not hasattr(filelock, "SoftFileLease"):
            raise Refused(
                f"The file system of {self.path.parent} has no flock, and filelock "
                f"{filelock.__version__} cannot do without. Run `pip install 'filelock>=3.30'`, "
                "or use a file system that has flock."
            )
        return filelock.SoftFileLease(
            self._lease,
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=LEASE_SECONDS / _BEATS,
            on_compromise=self._give_way,
        )

    def _has_flock(self) -> bool:
        """filelock is not left to find out: it would wait for ever, or for a dead host."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        except (PermissionError, IsADirectoryError) as error:
            if not os.access(self.path.parent, os.W_OK):
                raise
            raise Refused(
                f"Cannot open the lock {self.path}: {error.strerror}. If no job is at work there, "
                "delete it."
            ) from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES, *_NO_FLOCK):
                raise
            return error.errno not in _NO_FLOCK
        else:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that is being forked shares it
            return True
        finally:
            os.close(descriptor)

    def _last_beat(self) -> float | None:
        with suppress(OSError), self._lease.open("rb") as file:  # opening renews NFS's cache
            return os.fstat(file.fileno()).st_mtime
        return None

    def _give_way(self, loss: Any) -> None:
        """On the lease's thread. Another job may be writing now, so this one must not even save."""
        log.error(f"Stopped: the lock {self._lease} has been lost ({loss.reason}).")
        os._exit(Stopped.exit_code)


def _take(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(timeout=0)
    except (filelock.Timeout, getattr(filelock, "LeaseSettingsMismatch", filelock.Timeout)):
        return False
    return True
