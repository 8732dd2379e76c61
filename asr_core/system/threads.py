"""Threads that are not started without room to run.

If a new thread's stack fits but its first frame does not, Python waits for it for ever.
"""

import mmap
import resource
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_USUAL_STACK, _MARGIN = 8 << 20, 2 << 20


def start(work: Callable[[], object], name: str) -> threading.Thread:
    """One that does not hold up the process's exit."""
    _require_room()
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


class Pool(ThreadPoolExecutor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if len(self._threads) < self._max_workers:
            _require_room()
        return super().submit(fn, *args, **kwargs)


def _require_room() -> None:
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    size = _USUAL_STACK if stack == resource.RLIM_INFINITY else stack
    mmap.mmap(-1, size + _MARGIN, flags=mmap.MAP_PRIVATE).close()
