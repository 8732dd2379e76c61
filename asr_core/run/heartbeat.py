"""A rank's signs of life, which are also the points at which it obeys a stop signal."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from asr_core.distributed.group import Group
from asr_core.distributed.loss import PeerLost
from asr_core.distributed.watchdog import Watchdog
from asr_core.errors import Failed, Stopped
from asr_core.storage import files
from asr_core.system import processes

log = logging.getLogger(__name__)
RANKS_FOLDER = ".ranks"
_START_PREFIX = "start-"


def supersede_earlier_starts(folder: Path) -> None:
    """Remove the heartbeats of earlier starts from `folder`, so that their ranks keep out."""
    for path in folder.glob(f"{_START_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


class Heartbeat:
    """The main thread's link to the watchdog."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._watchdog: Watchdog | None = None
        self._start_folder: Path | None = None

    def start_watchdog(
        self, folder: Path, timeout_seconds: float, on_freeze: Callable[[str], None] | None = None
    ) -> closing[Watchdog]:
        """Start the watchdog, which looks out for frozen ranks. Closing the result stops it.

        Args:
            folder: The folder for the heartbeat files, which all ranks must be able to see.
            timeout_seconds: How long a rank may go without a sign of life.
            on_freeze: A function that is given the message if this rank is the frozen one, just
                before its process exits.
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
        start_folder = folder / f"{_START_PREFIX}{self._group.start_id}"
        self._watchdog = Watchdog(start_folder, self._group, timeout_seconds, end)
        self._start_folder = start_folder if self._group.size > 1 else None
        return closing(self._watchdog)

    def beat(self) -> None:
        """Give a sign of life, at a point where the work must not be interrupted."""
        if self._watchdog:
            self._watchdog.record_progress()

    def beat_or_stop(self) -> None:
        """Give a sign of life, and raise `PeerLost` or `Stopped` if the work is to end."""
        self.beat()
        self._group.require_all_ranks()
        name = processes.stop_signal()
        if name:
            raise Stopped(f"Rank {self._group.rank} received {name}.")

    def explain_loss(self, error: PeerLost) -> PeerLost:
        """Return an error that names the ranks which are gone, and is the same on all survivors."""
        return self._watchdog.explain_loss(str(error)).as_error() if self._watchdog else error

    @property
    def has_found_loss(self) -> bool:
        """True on the one rank that has told the others of a loss."""
        return self._watchdog is not None and self._watchdog.notice.is_own

    @property
    def is_superseded(self) -> bool:
        """True if a later start has taken the run over, as it may while this rank is frozen."""
        return self._start_folder is not None and not self._start_folder.exists()
