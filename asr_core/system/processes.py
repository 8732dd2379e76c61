"""Signals and process lifetimes, for the launcher, the ranks and the loader workers."""

import ctypes
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from asr_core.errors import Ended, Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
_received: list[str] = []


def stop_signal() -> str | None:
    """Return the name of the first stop signal that has arrived, or None.

    The signal shows here even if a library has swallowed its exception.
    """
    return _received[0] if _received else None


def stop_on_signals(first: Callable[[], None] = lambda: None) -> None:
    """Make each stop signal call `first` and then raise `Stopped`.

    This suits a process until it has something to save.
    """
    _received.clear()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: _stop_now(number, first))
    sys.unraisablehook = _resend_dropped_stop


@contextmanager
def catch_stop_signals(*, at_once: bool) -> Iterator[None]:
    """Catch the stop signals for the length of the block.

    With `at_once` a signal raises `Stopped`, as does one that has arrived earlier. Otherwise it
    only shows in `stop_signal`, so that the caller can save first.
    """
    handler = _stop_now if at_once else _note_signal
    with ExitStack() as stack:
        for number in STOP_SIGNALS:
            previous = signal.signal(number, lambda number, _: handler(number))
            stack.callback(signal.signal, number, previous)
        if at_once and _received:
            raise Stopped(f"Received {_received[0]}.")
        try:
            yield
        except Stopped:
            _received.clear()  # The signal has had its effect, and another run may follow.
            raise


def _stop_now(number: int, first: Callable[[], None] = lambda: None) -> None:
    _received.append(signal.Signals(number).name)
    # An ending that is under way has its own cause to report.
    if not isinstance(sys.exc_info()[1], Ended | SystemExit):
        first()
        raise Stopped(f"Received {_received[0]}.")


def _resend_dropped_stop(dropped: Any) -> None:
    """Repeat a signal whose exception Python has dropped, as it does within a finaliser."""
    if not isinstance(dropped.exc_value, Stopped):
        sys.__unraisablehook__(dropped)
        return
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM))
    timer.daemon = True
    timer.start()


def _note_signal(number: int) -> None:
    if number == signal.SIGINT:  # A second Ctrl-C does not wait for the save.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _received.append(signal.Signals(number).name)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent` dies, so no orphan keeps a GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:  # The parent has died already.
        os._exit(1)


def lift_memory_cap() -> None:
    """Raise this process's `RLIMIT_DATA` to its hard limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))


def describe_exit(code: int | None) -> str:
    """Return words such as "was killed by SIGTERM" for a child's exit `code`."""
    if code is None or code >= 0:
        return f"exited with status {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL (the kernel's out-of-memory killer, or someone's kill -9)"
    return f"was killed by {signal.Signals(-code).name}"
