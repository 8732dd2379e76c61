"""Logging to the screen, past any progress bar, and to a file."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from asr_core.storage.disk import Appender

_ROOT = logging.getLogger()


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "on_screen", True):
            with suppress(OSError, MemoryError):  # a closed terminal must not end a run
                tqdm.write(self.format(record), file=sys.stderr)


class _File(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.file = Appender(path)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MemoryError):
            self.file.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))


def _drop_unwritable_output() -> None:
    """Python exits with 120, whatever the status, if its output goes to a disk that is full."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        except ValueError:  # it has been closed
            pass


def log_to_screen(rank: int) -> None:
    """Rank 0 speaks for the job; the others only of their own errors."""
    tqdm.monitor_interval = 0  # no thread of its own, and no semaphore for a killed rank to leak
    tqdm.set_lock(threading.RLock())
    atexit.register(_drop_unwritable_output)
    handler = _Screen()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    _ROOT.handlers = [handler]
    _ROOT.setLevel(logging.INFO if rank == 0 else logging.ERROR)


@contextmanager
def also_to_file(path: Path) -> Iterator[None]:
    handler = _File(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    _ROOT.addHandler(handler)
    try:
        yield
    finally:
        _ROOT.removeHandler(handler)
        handler.file.close()
