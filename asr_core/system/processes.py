"""Signals and process lifetimes, for the launcher, the ranks and the loader workers."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from asr_core.errors import Ended, Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
JOB_START_VARIABLE = "ASR_JOB_START"
_PR_SET_PDEATHSIG = 1
_received: list[str] = []
_interrupted: list[str] = []  # those of `_received` that have raised `_Interrupt`


class _Interrupt(BaseException):
    """A stop signal on its way to `ending_as_stop`. No `except Exception` takes it for a fault."""


def stop_signal() -> str | None:
    """Return the name of the first stop signal that has arrived, or None.

    The signal shows here even if a library has swallowed its exception.
    """
    return _received[0] if _received else None


def as_stop(error: BaseException) -> Stopped | None:
    """Return the stop that was asked for if `error` may come of it, and None otherwise.

    A library may turn a signal into any error, and our code may turn that into a refusal. So once
    a signal has interrupted the work, all errors count as the stop. If it was only noted, so that
    the run could save, a foreseen ending such as a full disk keeps its own cause.
    """
    if not _received or isinstance(error, Stopped):
        return None
    if isinstance(error, Ended) and not _interrupted:
        return None
    return Stopped(f"Received {_received[0]}.")


@contextmanager
def ending_as_stop() -> Iterator[None]:
    """Raise `Stopped` in place of whatever a stop signal has caused in the block."""
    try:
        yield
    except (_Interrupt, Exception) as error:
        stop = as_stop(error)
        if stop:
            raise stop from error
        raise


def stop_on_signals(first: Callable[[], None] = lambda: None) -> None:
    """Make each stop signal call `first`, and then interrupt the work up to `ending_as_stop`.

    This suits a process until it has something to save.
    """
    _forget_signals()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: _stop_now(number, first))
    sys.unraisablehook = _resend_dropped_stop


@contextmanager
def catch_stop_signals(*, at_once: bool) -> Iterator[None]:
    """Catch the stop signals for the length of the block.

    With `at_once` a signal ends the block with `Stopped`, as does one that has arrived earlier.
    Otherwise it only shows in `stop_signal`, so that the caller can save first.
    """
    handler = _stop_now if at_once else _note_signal
    try:
        with ExitStack() as stack:
            if at_once:
                stack.enter_context(ending_as_stop())
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, lambda number, _: handler(number))
            if at_once:
                raise_if_stopped()
            yield
            if at_once:
                raise_if_stopped()
    except Stopped:
        _forget_signals()  # The signal has had its effect, and another run may follow.
        raise


def raise_if_stopped() -> None:
    """Raise `Stopped` if a stop signal has arrived, whose exception may have been swallowed."""
    if _received:
        raise Stopped(f"Received {_received[0]}.")


def _forget_signals() -> None:
    _received.clear()
    _interrupted.clear()


def _stop_now(number: int, first: Callable[[], None] = lambda: None) -> None:
    name = signal.Signals(number).name
    _received.append(name)
    # An ending that is under way has its own cause to report.
    if not isinstance(sys.exc_info()[1], _Interrupt | Ended | SystemExit):
        first()
        _interrupted.append(name)
        raise _Interrupt(name)


def _resend_dropped_stop(dropped: Any) -> None:
    """Repeat a signal whose exception Python has dropped, as it does within a finaliser."""
    if not isinstance(dropped.exc_value, _Interrupt):
        sys.__unraisablehook__(dropped)
        return
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM))
    timer.daemon = True
    timer.start()


def _note_signal(number: int) -> None:
    if number == signal.SIGINT:  # A second Ctrl-C does not wait for the save.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _received.append(signal.Signals(number).name)


def job_start_time() -> float:
    """Return the `time.monotonic()` at which the job began, before any restart of its ranks."""
    return float(os.environ.get(JOB_START_VARIABLE, time.monotonic()))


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
