"""What launcher, ranks and loader workers share about signals and lifetimes."""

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
    """The name of the first that has come, even if a library has swallowed its exception."""
    return _received[0] if _received else None


def stop_on_signals(first: Callable[[], None] = lambda: None) -> None:
    """Until a rank has something to save, a stop signal ends it as soon as `first` is done."""
    _received.clear()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: _stop_now(number, first))
    sys.unraisablehook = _stop_again


@contextmanager
def handling_signals(*, at_once: bool) -> Iterator[None]:
    """Within this a stop signal raises `Stopped` at once, or only shows in `stop_signal`."""
    handle = _stop_now if at_once else _stop_later
    with ExitStack() as stack:
        for number in STOP_SIGNALS:
            before = signal.signal(number, lambda number, _: handle(number))
            stack.callback(signal.signal, number, before)
        if at_once and _received:
            raise Stopped(f"Received {_received[0]}.")
        try:
            yield
        except Stopped:
            _received.clear()  # it has had its effect, and the process may start another run
            raise


def _stop_now(number: int, first: Callable[[], None] = lambda: None) -> None:
    _received.append(signal.Signals(number).name)
    if not isinstance(sys.exc_info()[1], Ended | SystemExit):  # which has its own cause to report
        first()
        raise Stopped(f"Received {_received[0]}.")


def _stop_again(dropped: Any) -> None:
    """Python drops an exception that a signal raises in a finaliser, so the signal is repeated."""
    if not isinstance(dropped.exc_value, Stopped):
        sys.__unraisablehook__(dropped)
        return
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM))
    timer.daemon = True
    timer.start()


def _stop_later(number: int) -> None:
    if number == signal.SIGINT:  # a second Ctrl-C does not wait for the save
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _received.append(signal.Signals(number).name)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent` dies, so no orphan keeps a GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:  # too late already
        os._exit(1)


def lift_memory_cap() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))


def describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with status {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL (the kernel's out-of-memory killer, or someone's kill -9)"
    return f"was killed by {signal.Signals(-code).name}"
