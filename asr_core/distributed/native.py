"""Calls into torch that may never return, because they wait for a rank that is frozen.

Python can neither interrupt such a call nor run a signal handler during it. So the call gets a
thread of its own, which the caller can abandon.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

from asr_core.errors import Failed
from asr_core.system import threads

T = TypeVar("T")
_abandoned_threads: list[threading.Thread] = []


class BackgroundCall(Generic[T]):
    """A function that starts at once, in a thread that can be abandoned."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._future: Future[T] = Future()
        self._thread = threads.start(lambda: self._run(work), "ranks")

    def wait(self, seconds: float) -> bool:
        """Wait for at most `seconds`, and return whether the call has ended."""
        self._thread.join(seconds)
        return self._future.done()

    def result(self) -> T:
        """Return the call's result, or raise its exception."""
        return self._future.result()

    def abandon_after(self, seconds: float) -> None:
        """Wait for at most `seconds`, and mark the process as stuck if the call still runs."""
        try:
            self._thread.join(seconds)
        finally:  # A stop signal may end the wait too.
            if not self._future.done():
                _abandoned_threads.append(self._thread)
                exit_with(Failed.exit_code)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)


def is_stuck() -> bool:
    """Return whether this process has abandoned a call, which leaves torch's groups unusable."""
    return bool(_abandoned_threads)


def exit_with(code: int) -> None:
    """Set the exit status of a stuck process to `code`. The last call counts.

    A stuck process skips the interpreter's teardown. There torch's destructors would wait for the
    same frozen rank, and a call that returned after all would abort the process.
    """

    def exit_at_once() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)

    if is_stuck():
        atexit.register(exit_at_once)
