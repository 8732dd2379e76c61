"""Logging to the screen, past any progress bar, and to a file."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

_ROOT = logging.getLogger()


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "on_screen", True):
            with suppress(OSError, MemoryError):  # a closed terminal must not end a run
                tqdm.write(self.format(record), file=sys.stderr)


def log_to_screen(rank: int) -> None:
    """Rank 0 speaks for the job; the others only of their own errors."""
    tqdm.monitor_interval = 0  # no thread of its own, and no semaphore for a killed rank to leak
    tqdm.set_lock(threading.RLock())
    handler = _Screen()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    _ROOT.handlers = [handler]
    _ROOT.setLevel(logging.INFO if rank == 0 else logging.ERROR)


@contextmanager
def also_to_file(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    _ROOT.addHandler(handler)
    try:
        yield
    finally:
        _ROOT.removeHandler(handler)
        with suppress(OSError):
            handler.close()
