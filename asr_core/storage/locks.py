"""Locks between processes, on any hosts, that never outlive their holder.

The system frees a `flock` when its holder dies. A file system without `flock` gets a lease instead:
a file that its holder keeps touching, and that others take over once those heartbeats have ceased.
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
_HEARTBEATS_PER_LEASE = 30
_ENOTSUPP = 524  # the kernel's internal code, which has no name in errno
_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, _ENOTSUPP)
_FIRST_NOTICE_SECONDS = 1
_NOTICE_INTERVAL_SECONDS = 300


class LockBusy(Exception):
    """The error for a lock that a live process holds."""


class Lock:
    """An exclusive lock on the file `path`. A `with` block acquires it, unless it is held."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lease = path.with_name(f"{path.name}.lease")
        self._held: filelock.BaseFileLock | None = None

    def __enter__(self) -> "Lock":
        return self if self._held else self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self, timeout: float = math.inf) -> "Lock":
        """Wait for the lock and return it, or raise `LockBusy` after `timeout` seconds.

        A lease that shows no heartbeat is waited out, however short the timeout is.
        """
        lock = self._create_lock()
        is_lease = lock.lock_file != str(self.path)
        started = time.monotonic()
        next_notice = _FIRST_NOTICE_SECONDS
        holder_is_alive = not is_lease
        heartbeat = self._read_heartbeat()
        heartbeat_seen_at = started
        while not _try_acquire(lock):
            now = time.monotonic()
            if is_lease:
                latest = self._read_heartbeat()
                # A lease that has gone, perhaps as this very try has broken it, is no sign of life.
                if latest not in (heartbeat, None):
                    holder_is_alive = True
                    heartbeat = latest
                    heartbeat_seen_at = now
                elif now - heartbeat_seen_at > 1.5 * LEASE_SECONDS:
                    # The lease is so damaged that filelock will not take it over.
                    self._lease.unlink(missing_ok=True)
            if holder_is_alive and now - started >= timeout:
                raise LockBusy(str(self.path))
            if now - started >= next_notice:
                next_notice += _NOTICE_INTERVAL_SECONDS
                lapse = f" If that has died, it lapses in {LEASE_SECONDS:g} s." if is_lease else ""
                log.info(f"Waiting for the lock {lock.lock_file} of another process.{lapse}")
            time.sleep(0.05)
        self._held = lock
        return self

    def release(self) -> None:
        """Release the lock, if this object holds it."""
        if self._held is not None:
            self._held.release()
            self._held = None

    def is_held(self) -> bool:
        """Return whether any process holds the lock, without waiting.

        For a lease this trusts the hosts' clocks, which `acquire` does not.
        """
        lock = self._create_lock()
        if _try_acquire(lock):
            lock.release()
            return False
        is_lease = lock.lock_file != str(self.path)
        return not is_lease or time.time() - (self._read_heartbeat() or 0) < LEASE_SECONDS

    def _create_lock(self) -> filelock.BaseFileLock:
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
            heartbeat_interval=LEASE_SECONDS / _HEARTBEATS_PER_LEASE,
            on_compromise=self._exit_on_lost_lease,
        )

    def _has_flock(self) -> bool:
        """Probe the file system. Left to find out, filelock waits for ever, or for a dead host."""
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
            if error.errno not in (errno.EAGAIN, errno.EACCES, *_NO_FLOCK_ERRNOS):
                raise
            return error.errno not in _NO_FLOCK_ERRNOS
        else:
            # Closing is not enough, since a child that is being forked shares the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            return True
        finally:
            os.close(descriptor)

    def _read_heartbeat(self) -> float | None:
        """Return when the lease was last touched. Opening the file renews NFS's cache of that."""
        with suppress(OSError), self._lease.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime
        return None

    def _exit_on_lost_lease(self, loss: Any) -> None:
        """End the process from the lease's thread, without saving: another job may be writing."""
        log.error(f"Stopped: the lock {self._lease} has been lost ({loss.reason}).")
        os._exit(Stopped.exit_code)


def _try_acquire(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(timeout=0)
    except (filelock.Timeout, getattr(filelock, "LeaseSettingsMismatch", filelock.Timeout)):
        return False
    return True
