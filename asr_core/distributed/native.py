"""Calls into torch that may never return, because they wait for a rank that is frozen.

Python can neither interrupt such a call nor run a signal's handler during it. So it gets a thread
of its own, which the caller can leave behind.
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
_left_behind: list[threading.Thread] = []


class Call(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._outcome: Future[T] = Future()
        self._thread = threads.start(lambda: self._run(work), "ranks")

    def ends_within(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return self._outcome.done()

    def result(self) -> T:
        """What the call has returned or raised."""
        return self._outcome.result()

    def give_up_after(self, seconds: float) -> None:
        try:
            self._thread.join(seconds)
        finally:  # also if a stop signal ends the wait
            if not self._outcome.done():
                _left_behind.append(self._thread)
                exit_with(Failed.exit_code)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._outcome.set_result(work())
        except BaseException as error:
            self._outcome.set_exception(error)


def is_stuck() -> bool:
    """Whether this process has given up on a call, which leaves torch's groups unusable."""
    return bool(_left_behind)


def exit_with(code: int) -> None:
    """Name the exit status of a stuck process; the last one named counts.

    Such a process skips the interpreter's teardown. There torch's destructors would wait for the
    same rank, and a call that returned after all would abort the process.
    """

    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)

    if is_stuck():
        atexit.register(leave)
