"""This process as one rank of a job: its group, its memory, its signals and its signs of life."""

import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from asr_core import files, processes
from asr_core.config import RunConfig
from asr_core.distributed.group import Group, PeerLost
from asr_core.distributed.watchdog import Watchdog
from asr_core.errors import Failed, Stopped
from asr_core.optim.precision import without_cudnn_attention
from asr_core.run.crashes import CrashGuard
from asr_core.run.memory import Memory, set_library_defaults

log = logging.getLogger(__name__)
T = TypeVar("T")


class Rank(ExitStack):
    """A context manager. Entering it joins the other ranks."""

    def __init__(self, cfg: RunConfig) -> None:
        super().__init__()
        set_library_defaults()
        self.cfg = cfg
        self.group = Group(cfg.distributed, cfg.device)
        self.device = self.group.device
        self.memory = Memory(self.device, cfg.memory.limit_for(self.group.rank, self.group.size))
        self.guard = CrashGuard()
        self._incidents: list[dict[str, Any]] = []
        self._watchdog: Watchdog | None = None
        self._signal: str | None = None
        self._born = time.monotonic()

    def __enter__(self) -> "Rank":
        self.group.connect()
        self.callback(self.group.close)
        self.callback(self.memory.close)
        self.callback(self.guard.close)
        self.enter_context(without_cudnn_attention())
        return self

    def watch(self, folder: Path, last_words: Callable[[str], None] = lambda message: None) -> None:
        """From here on a frozen rank ends the job. `folder` is one that all ranks can see."""

        def end(message: str) -> None:
            log.error(message)
            last_words(message)
            os._exit(Failed.exit_code)  # the main thread may never run again

        files.make_folder(folder, "exp_dir")
        self._watchdog = Watchdog(folder, self.group, self.cfg.distributed.timeout_seconds, end)
        self.callback(self._watchdog.close)

    def unhurried(self, work: Callable[[], T]) -> Callable[[], T]:
        """Mark start-up `work` that gives no signs of life, and may take any time."""

        def run() -> T:
            self.group.is_waiting = True
            try:
                return work()
            finally:
                self.group.is_waiting = False

        return run

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._born

    def defer_signals(self) -> None:
        """From here on a stop signal takes effect at the next `tick`."""
        for number in processes.STOP_SIGNALS:
            self.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def alive(self) -> None:
        if self._watchdog:
            self._watchdog.tick()

    def tick(self) -> None:
        """A sign of life, at a point where the work in hand can be given up."""
        self.alive()
        if self._signal:
            raise Stopped(f"Rank {self.group.rank} received {self._signal}.")

    def report(self, event: str, message: str, **details: Any) -> None:
        """Note an incident, for rank 0 to record after the next collective."""
        rank = self.group.rank
        self._incidents.append({"event": event, "rank": rank, "message": message, **details})

    def take_incidents(self) -> list[dict[str, Any]]:
        incidents, self._incidents = self._incidents, []
        return incidents

    def name_the_lost(self, error: PeerLost) -> PeerLost:
        silent = self._watchdog.silent_ranks() if self._watchdog else []
        return PeerLost(f"Rank {', '.join(map(str, silent))} is gone.") if silent else error

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:  # a second Ctrl-C does not wait for the save
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        self._signal = signal.Signals(number).name
