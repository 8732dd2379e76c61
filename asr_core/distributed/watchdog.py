"""Finding a rank that is dead or frozen, instead of waiting for it for ever."""

import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from asr_core.distributed.group import Group
from asr_core.distributed.loss import Notice, RankLoss
from asr_core.system import processes, threads

_BEAT_SECONDS = 0.5
_NAMING_SECONDS = 4 * _BEAT_SECONDS
# torchrun and SLURM kill a job 30 s after they have asked it to stop, which leaves 20 s to save.
_TIMEOUT_WHEN_STOPPING = 10.0
# The last byte of a heartbeat says whether a single collective has outlasted the timeout.
_BLOCKED = b"!"
_RUNNING = b"."


class Watchdog:
    """A thread that watches this rank's progress and the next rank's heartbeat file.

    It counts its own beats and not the clock, so a job that is suspended as a whole is not taken
    for frozen. If this rank is frozen, it ends the process. If another is, it tells all ranks,
    which break off their collectives.

    Args:
        folder: The folder of this start's heartbeat files, which all ranks must be able to see.
        group: The ranks of the job.
        timeout_seconds: How long a rank may go without a sign of life.
        end: The function that ends this process, given a message.
    """

    def __init__(
        self, folder: Path, group: Group, timeout_seconds: float, end: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._group = group
        self._end_process = end
        self.notice = Notice(folder / "lost")
        self._timeout_seconds = timeout_seconds
        self._progress = 0  # Only the main thread writes this counter.
        self._checked_progress = -1
        self._stalled_seconds = 0.0  # since this rank's last progress
        self._neighbour_heartbeat = b""
        self._silent_seconds = 0.0  # since that heartbeat last changed
        self._collective_start: float | None = None
        self._blocked_seconds = 0.0  # in the current collective
        if group.size > 1:  # Make the file now, so that a disk that fills up cannot silence it.
            folder.mkdir(exist_ok=True)
            self._path(group.rank).write_bytes(uuid.uuid4().bytes + _RUNNING)
        self._closed = threading.Event()
        self._thread = threads.start(self._watch, "watchdog")

    def record_progress(self) -> None:
        """Record that the main thread has made progress."""
        self._progress += 1

    def close(self) -> None:
        """Stop the thread. The last rank to do so removes the folder, unless it has a notice."""
        self._closed.set()
        self._thread.join(timeout=5)
        with suppress(OSError):
            self._path(self._group.rank).unlink()
            self._folder.rmdir()

    def explain_loss(self, message: str) -> RankLoss:
        """Return the loss that has broken a collective, and tell the other ranks of it.

        It names the ranks that are gone, which may take two seconds. If none is, it has `message`.
        """
        others = [rank for rank in range(self._group.size) if rank != self._group.rank]
        before = {rank: self._read_heartbeat(rank) for rank in others}
        deadline = time.monotonic() + _NAMING_SECONDS
        gone: list[int] = []
        while not (gone or self.notice.read()) and time.monotonic() < deadline:
            time.sleep(0.02)
            gone = [rank for rank, x in self._group.local_processes.items() if _has_exited(x)]
        if not gone:  # A rank that has left in an orderly way has removed its heartbeat.
            gone = [rank for rank in others if self._read_heartbeat(rank) in (before[rank], b"")]
        loss = RankLoss(f"Rank {', '.join(map(str, gone))} is gone." if gone else message)
        self.notice.post(loss)
        loss = self.notice.read() or loss
        self._act_on(loss)
        return loss

    def _watch(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            with suppress(MemoryError, OSError):  # The main thread meets and reports these too.
                self._check_progress()
                if self._group.size > 1:
                    self._write_heartbeat()
                    self._check_neighbour()
                    self._check_deadlock()
                    self._check_notice()

    def _check_progress(self) -> None:
        progress = self._progress
        is_alive = progress != self._checked_progress or self._group.is_waiting
        self._checked_progress = progress
        factor = self._group.timeout_factor
        self._stalled_seconds = 0.0 if is_alive else self._stalled_seconds + _BEAT_SECONDS / factor
        if self._stalled_seconds >= self._timeout_seconds:
            silence = _describe_silence(factor * self._timeout_seconds)
            stack = _format_main_stack()
            self._end_process(f"Rank {self._group.rank} is frozen: it {silence}, at\n{stack}")

    def _check_neighbour(self) -> None:
        neighbour = (self._group.rank + 1) % self._group.size
        heartbeat = self._read_heartbeat(neighbour)
        is_unchanged = heartbeat == self._neighbour_heartbeat
        self._neighbour_heartbeat = heartbeat
        self._silent_seconds = self._silent_seconds + _BEAT_SECONDS if is_unchanged else 0.0
        is_frozen = self._silent_seconds >= self._timeout_seconds
        # Without the neighbour's shard nothing could be saved, so nothing is gained by hurrying.
        is_in_a_hurry = processes.stop_signal() and not self._group.config.shard_optimizer
        if is_frozen or (is_in_a_hurry and self._silent_seconds >= _TIMEOUT_WHEN_STOPPING):
            silence = _describe_silence(self._silent_seconds)
            message = f"Rank {neighbour} is dead or frozen: it {silence}."
            frozen = neighbour if is_frozen else None
            self._declare(RankLoss(message, is_by_watchdog=True, frozen=frozen))

    def _check_deadlock(self) -> None:
        """Break off if all ranks wait at once. Any fewer may wait for a slow one for ever."""
        ranks = range(self._group.size)
        if self._group.is_main and all(self._read_heartbeat(n).endswith(_BLOCKED) for n in ranks):
            message = (
                f"All ranks have waited for each other for {self._timeout_seconds:g} "
                "s. The network has failed, or they have called the trainer in "
                f"different orders. Rank 0 is at\n{_format_main_stack()}"
            )
            self._declare(RankLoss(message, is_by_watchdog=True))

    def _check_notice(self) -> None:
        loss = self.notice.read()
        if loss:
            self._act_on(loss)

    def _declare(self, loss: RankLoss) -> None:
        self.notice.post(loss)
        self._act_on(loss)

    def _act_on(self, loss: RankLoss) -> None:
        self._group.break_off(loss)
        if loss.frozen in self._group.local_processes:
            with suppress(psutil.Error):
                self._group.local_processes[loss.frozen].kill()

    def _write_heartbeat(self) -> None:
        before = self._collective_start
        self._collective_start = self._group.in_collective_since
        is_same = before is not None and before == self._collective_start
        self._blocked_seconds = self._blocked_seconds + _BEAT_SECONDS if is_same else 0.0
        state = _BLOCKED if self._blocked_seconds >= self._timeout_seconds else _RUNNING
        path = self._path(self._group.rank)
        path.touch()
        with path.open("r+b") as file:  # Overwriting in place also works on a full disk.
            file.write(uuid.uuid4().bytes + state)

    def _path(self, rank: int) -> Path:
        return self._folder / f"heartbeat-{rank}"

    def _read_heartbeat(self, rank: int) -> bytes:
        try:
            return self._path(rank).read_bytes()
        except OSError:
            return b""


def _has_exited(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _describe_silence(seconds: float) -> str:
    return f"has shown no sign of life for {seconds:g} s"


def _format_main_stack() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return "".join(traceback.format_stack(frame, limit=4))
