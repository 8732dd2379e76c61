"""A rank's signs of life, and the stop signals that it heeds when it gives one."""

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
    def __init__(self, group: Group) -> None:
        self._group = group
        self._watchdog: Watchdog | None = None

    def watched(
        self, folder: Path, timeout_seconds: float, last_words: Callable[[str], None] | None = None
    ) -> closing[Watchdog]:
        """Within this a frozen rank ends the job. `folder` is one that all ranks can see."""

        def end(message: str) -> None:
            try:
                processes.lift_memory_cap()
                log.error(message)
                if last_words:
                    last_words(message)
            finally:
                os._exit(Failed.exit_code)  # the main thread may never run again

        files.make_folder(folder, "exp_dir")
        self._watchdog = Watchdog(folder, self._group, timeout_seconds, end)
        return closing(self._watchdog)

    def alive(self) -> None:
        if self._watchdog:
            self._watchdog.tick()

    def tick(self) -> None:
        """A sign of life, at a point where the work in hand can be given up."""
        self.alive()
        if name := processes.stop_signal():
            raise Stopped(f"Rank {self._group.rank} received {name}.")

    def name_the_lost(self, error: PeerLost) -> PeerLost:
        silent = self._watchdog.silent_ranks() if self._watchdog else []
        return PeerLost(f"Rank {', '.join(map(str, silent))} is gone.") if silent else error
