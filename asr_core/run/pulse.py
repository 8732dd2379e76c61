"""A rank's signs of life, and the stop signals that it heeds when it gives one."""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import FrameType

from asr_core import files, processes
from asr_core.distributed.group import Group, PeerLost
from asr_core.distributed.watchdog import Watchdog
from asr_core.errors import Failed, Stopped

log = logging.getLogger(__name__)
RANKS_FOLDER = ".ranks"


class Pulse:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._watchdog: Watchdog | None = None
        self._signal: str | None = None

    def watched(
        self, folder: Path, timeout_seconds: float, last_words: Callable[[str], None] | None = None
    ) -> closing[Watchdog]:
        """Within this a frozen rank ends the job. `folder` is one that all ranks can see."""

        def end(message: str) -> None:
            log.error(message)
            if last_words:
                last_words(message)
            os._exit(Failed.exit_code)  # the main thread may never run again

        files.make_folder(folder, "exp_dir")
        self._watchdog = Watchdog(folder, self._group, timeout_seconds, end)
        return closing(self._watchdog)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Within this a stop signal takes effect at the next `tick`."""
        with ExitStack() as stack:
            for number in processes.STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def alive(self) -> None:
        if self._watchdog:
            self._watchdog.tick()

    def tick(self) -> None:
        """A sign of life, at a point where the work in hand can be given up."""
        self.alive()
        if self._signal:
            raise Stopped(f"Rank {self._group.rank} received {self._signal}.")

    def name_the_lost(self, error: PeerLost) -> PeerLost:
        silent = self._watchdog.silent_ranks() if self._watchdog else []
        return PeerLost(f"Rank {', '.join(map(str, silent))} is gone.") if silent else error

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:  # a second Ctrl-C does not wait for the save
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        self._signal = signal.Signals(number).name
