"""Calls into torch that may never return, because they wait for a rank that is frozen.

Python can neither interrupt such a call nor run a signal handler during it. So the call gets a
thread of its own, which the caller can abandon.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from asr_core.errors import Failed
from asr_core.system import threads

T = TypeVar("T")
_stuck = threading.Event()


class BackgroundCall(Generic[T]):
    """A function that starts at once, in a thread that can be abandoned."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._future: Future[T] = Future()
        self._thread = threads.start(lambda: _complete(self._future, work), "ranks")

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
                mark_stuck()


class CallThread:
    """A lasting thread that makes one call at a time, after it has called `set_up`.

    It is started early, since later there may be no memory for its stack.
    """

    def __init__(self, set_up: Callable[[], None]) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        self._interruption: Future[None] = Future()
        threads.start(self._serve, "collectives")
        self.call(set_up)

    def call(self, work: Callable[[], object]) -> bool:
        """Run `work` and return True, or abandon it at an `interrupt` and return False."""
        future: Future[Any] = Future()
        self._calls.put((future, work))
        try:
            wait([future, self._interruption], return_when=FIRST_COMPLETED)
        finally:  # A stop signal may end the wait too.
            is_done = future.done()
            if not is_done:
                mark_stuck()
        if is_done:
            future.result()
        return is_done

    def interrupt(self) -> None:
        """End the wait for the current call, and for all later ones. Any thread may call this."""
        with suppress(InvalidStateError):
            self._interruption.set_result(None)

    def close(self) -> None:
        """Let the thread end after its current call."""
        self._calls.put(None)

    def _serve(self) -> None:
        for future, work in iter(self._calls.get, None):
            _complete(future, work)


def _complete(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def mark_stuck() -> None:
    """Note that torch's groups can be neither used nor destroyed."""
    _stuck.set()
    exit_with(Failed.exit_code)


def is_stuck() -> bool:
    """Return whether this process has abandoned a call, which leaves torch's groups unusable."""
    return _stuck.is_set()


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
