"""A rank's signs of life, which are also the points at which it obeys a stop signal."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from asr_core.distributed.group import Group, PeerLost
from asr_core.distributed.watchdog import Watchdog
from asr_core.errors import Failed, Stopped
from asr_core.storage import files
from asr_core.system import processes

log = logging.getLogger(__name__)
RANKS_FOLDER = ".ranks"


class Heartbeat:
    """The main thread's link to the watchdog."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._watchdog: Watchdog | None = None

    def start_watchdog(
        self, folder: Path, timeout_seconds: float, on_freeze: Callable[[str], None] | None = None
    ) -> closing[Watchdog]:
        """Start the watchdog, which ends the job if a rank freezes. Closing the result stops it.

        Args:
            folder: The folder for the heartbeat files, which all ranks must be able to see.
            timeout_seconds: How long a rank may go without a sign of life.
            on_freeze: A function that is given the message just before the process exits.
        """

        def end(message: str) -> None:
            try:
                processes.lift_memory_cap()
                log.error(message)
                if on_freeze:
                    on_freeze(message)
            finally:
                os._exit(Failed.exit_code)  # The main thread may never run again.

        files.make_folder(folder, "exp_dir")
        self._watchdog = Watchdog(folder, self._group, timeout_seconds, end)
        return closing(self._watchdog)

    def beat(self) -> None:
        """Give a sign of life, at a point where the work must not be interrupted."""
        if self._watchdog:
            self._watchdog.record_progress()

    def beat_or_stop(self) -> None:
        """Give a sign of life, and raise `Stopped` if a stop signal has arrived."""
        self.beat()
        name = processes.stop_signal()
        if name:
            raise Stopped(f"Rank {self._group.rank} received {name}.")

    def identify_lost_ranks(self, error: PeerLost) -> PeerLost:
        """Return an error that names the ranks which are gone, or `error` if none is silent."""
        silent = self._watchdog.silent_ranks() if self._watchdog else []
        return PeerLost(f"Rank {', '.join(map(str, silent))} is gone.") if silent else error
