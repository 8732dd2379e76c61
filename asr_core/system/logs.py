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


class _ScreenHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "on_screen", True):
            with suppress(OSError, MemoryError):  # A closed terminal must not end a run.
                tqdm.write(self.format(record), file=sys.stderr)


class _FileHandler(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.file = Appender(path)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MemoryError):
            self.file.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))


def _drop_unwritable_output() -> None:
    """Discard output that cannot be flushed, or Python would exit with 120 whatever the status."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        except ValueError:  # The stream has been closed.
            pass


def log_to_screen(rank: int) -> None:
    """Send the log to standard error. If `rank` is not 0, only errors are shown."""
    # tqdm must start no thread, and make no semaphore for a killed rank to leak.
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())
    atexit.register(_drop_unwritable_output)
    handler = _ScreenHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    _ROOT.handlers = [handler]
    _ROOT.setLevel(logging.INFO if rank == 0 else logging.ERROR)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append the log to the file at `path` too, for the length of the block."""
    handler = _FileHandler(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    _ROOT.addHandler(handler)
    try:
        yield
    finally:
        _ROOT.removeHandler(handler)
        handler.file.close()
