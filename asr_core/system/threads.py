"""Threads that are started only if there is enough memory for them to run.

If a new thread's stack fits but its first frame does not, Python waits for it for ever.
"""

import mmap
import resource
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_DEFAULT_STACK_BYTES = 8 << 20
_MARGIN_BYTES = 2 << 20


def start(work: Callable[[], object], name: str) -> threading.Thread:
    """Run `work` in a daemon thread called `name`, which does not hold up the process's exit."""
    _require_stack_memory()
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


class Pool(ThreadPoolExecutor):
    """A thread pool that checks for memory before it may start another thread."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if len(self._threads) < self._max_workers:
            _require_stack_memory()
        return super().submit(fn, *args, **kwargs)


def _require_stack_memory() -> None:
    """Raise `OSError` unless a thread's stack and a margin can be mapped."""
    stack_limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    size = _DEFAULT_STACK_BYTES if stack_limit == resource.RLIM_INFINITY else stack_limit
    mmap.mmap(-1, size + _MARGIN_BYTES, flags=mmap.MAP_PRIVATE).close()
