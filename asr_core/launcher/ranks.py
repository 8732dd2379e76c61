"""One start of the ranks of this machine: their processes, and why they have ended."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from asr_core.checkpoint.store import Store
from asr_core.config import RunConfig
from asr_core.distributed import rendezvous
from asr_core.distributed.devices import TooFewGpus, is_device_fault
from asr_core.distributed.group import SLOW_TIMEOUT_FACTOR
from asr_core.distributed.loss import PeerLost, PeerSilent
from asr_core.distributed.roll_call import JoinFailed
from asr_core.errors import Ended, Failed, Stopped
from asr_core.launcher.endings import describe_bug, translate_errors
from asr_core.records import status
from asr_core.system import logs, processes
from asr_core.system.stack import call_with_stack_reserved

_GRACE_SECONDS = 5  # for the other ranks to end, once nothing is left to save


class RankDied(Failed):
    """The death of a rank's process or of its GPU."""


class RankRaised(Failed):
    """An unforeseen exception on a rank."""


class _Report(NamedTuple):
    """What a rank tells its parent before it exits."""

    result: Any = None
    ending: Ended | None = None


@dataclass
class _Child:
    rank: int
    process: BaseProcess
    pipe: Connection
    report: _Report | None = None
    ended_at: float | None = None

    @property
    def has_finished(self) -> bool:
        return self.report is not None and self.report.ending is None

    @property
    def ending(self) -> Ended | None:
        return self.report.ending if self.report else None

    def poll(self) -> None:
        has_exited = self.process.exitcode is not None
        with suppress(EOFError):
            if self.report is None and self.pipe.poll():
                self.report = self.pipe.recv()
        # A rank that has reported an error is not waited for: its exit may hang on the others.
        if self.ended_at is None and (has_exited or self.ending):
            self.ended_at = time.monotonic()


class Ranks:
    """The processes of one start. They run from `start` until `has_ended`, or until `kill`.

    Args:
        task: The function that each rank runs.
        cfg: Its argument.
        slots: The index on this machine of each rank, which is also that of its GPU.
        job_start: The `time.monotonic()` of the job's first start.
    """

    def __init__(
        self, task: Callable[[Any], Any], cfg: RunConfig, slots: Sequence[int], job_start: float
    ) -> None:
        self._task = task
        self._cfg = cfg
        self._slots = list(slots)
        self._job_start = job_start
        self._exp_dir = Path(cfg.exp_dir)
        self._status_before = status.read_status(self._exp_dir)
        self._folder = tempfile.TemporaryDirectory(prefix="asr-ranks-")
        self._children: list[_Child] = []
        self._timeout_seconds = cfg.distributed.timeout_seconds
        self._is_stopping = False
        self._has_terminated = False

    def start(self) -> dict[int, int | None]:
        """Start the processes, and return their ids by rank."""
        resource_tracker.ensure_running()  # Started later, it would unblock the signals.
        # The ranks inherit the mask, so a signal waits until they are ready for it.
        signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
        try:
            for rank in range(len(self._slots)):
                self._children.append(self._start_rank(rank))
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
        return {child.rank: child.process.pid for child in self._children}

    def ask_to_stop(self) -> None:
        """Have the ranks save and exit, since the job has been asked to stop."""
        self._is_stopping = True
        self._terminate()

    def kill(self) -> None:
        """Kill the ranks that are still there."""
        for child in self._children:
            child.process.kill()
        for child in self._children:
            child.process.join(timeout=_GRACE_SECONDS)
        self._folder.cleanup()

    def has_ended(self) -> bool:
        """Return whether all ranks have ended, or the rest have had their time after one has."""
        for child in self._children:
            child.poll()
        if all(child.ended_at for child in self._children):
            return True
        early = self._ended_early()
        # One that has lost a peer has told the others itself.
        if not self._has_terminated and any(not isinstance(x.ending, PeerLost) for x in early):
            self._terminate()
        return bool(early) and self._is_time_up(early)

    @property
    def has_finished(self) -> bool:
        """True if the task has returned on all ranks."""
        return all(child.has_finished for child in self._children)

    @property
    def result(self) -> Any:
        """What the task has returned on rank 0."""
        report = self._children[0].report
        return report.result if report else None

    @property
    def lost_slots(self) -> set[int]:
        """The slots whose ranks have died or raised an exception, or else have never ended."""
        early = self._ended_early()
        lost = [x for x in early if isinstance(x.ending, RankDied | RankRaised | None)]
        lost = lost or [child for child in self._children if not child.ended_at]
        return {self._slots[child.rank] for child in lost}

    @property
    def has_survivors(self) -> bool:
        """True if a rank has ended only because another was lost."""
        return any(isinstance(child.ending, PeerLost) for child in self._children)

    def find_first_cause(self) -> Ended:
        """Return the reason why the ranks have not finished."""
        early = self._ended_early()
        for child in early:
            if isinstance(child.ending, PeerSilent):  # The survivors have killed a frozen rank.
                return child.ending
        # A rank that has only lost a peer knows the least.
        child = next((x for x in early if not isinstance(x.ending, PeerLost)), early[0])
        if child.ending:
            return child.ending
        recorded = status.read_status(self._exp_dir)
        has_recorded = recorded != self._status_before and recorded.get("status") == "failed"
        if child.process.exitcode == Failed.exit_code and has_recorded:
            return RankDied(recorded["message"])  # Its own watchdog has ended it.
        how = processes.describe_exit(child.process.exitcode)
        return RankDied(f"Rank {child.rank} (pid {child.process.pid}) {how}.")

    def _terminate(self) -> None:
        self._has_terminated = True
        for child in self._children:
            child.process.terminate()

    def _ended_early(self) -> list[_Child]:
        early = [child for child in self._children if child.ended_at and not child.has_finished]
        return sorted(early, key=lambda child: child.ended_at or 0)

    def _is_time_up(self, early: list[_Child]) -> bool:
        """Return whether to wait no longer for the ranks that are left, which may have to save."""
        now = time.monotonic()
        if now - (early[0].ended_at or now) > SLOW_TIMEOUT_FACTOR * self._timeout_seconds:
            return True
        # A survivor has had its turn to save before it ends, and a stop has been saved together.
        conclusive: tuple[type[Ended], ...] = (PeerLost, JoinFailed)
        if self._is_stopping:
            conclusive += (Stopped,)
        since = next((x.ended_at for x in early if isinstance(x.ending, conclusive)), None)
        return since is not None and now - since > _GRACE_SECONDS and not self._is_saving()

    def _is_saving(self) -> bool:
        lock = Store(self._exp_dir).lock()
        return lock.path.exists() and lock.is_held()

    def _start_rank(self, rank: int) -> _Child:
        size = str(len(self._slots))
        environment = {
            "RANK": str(rank),
            "LOCAL_RANK": str(self._slots[rank]),
            "GROUP_RANK": "0",
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
            rendezvous.STORE_FILE: os.path.join(self._folder.name, "store"),
            processes.JOB_START_VARIABLE: str(self._job_start),
        }
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        arguments = (self._task, self._cfg, environment, os.getpid(), sender)
        process = context.Process(target=_rank_main, args=arguments)
        process.start()
        sender.close()
        return _Child(rank, process, receiver)


def _rank_main(
    task: Callable[[Any], Any],
    cfg: RunConfig,
    environment: dict[str, str],
    parent: int,
    pipe: Connection,
) -> None:
    processes.die_with_parent(parent)
    os.environ.update(environment)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    rank = int(environment["RANK"])
    logs.log_to_screen(rank)
    gc.freeze()
    try:
        with translate_errors():
            processes.stop_on_signals()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
            try:
                report = _Report(result=call_with_stack_reserved(lambda: task(cfg)))
            finally:
                _ignore_stop_signals()
    except (PeerLost, JoinFailed, TooFewGpus) as ending:  # The parent acts on their types.
        report = _Report(ending=ending)
    except Ended as ending:
        report = _Report(ending=ending.as_plain())
    except Exception as error:
        traceback.print_exc()
        kind = RankDied if is_device_fault(error) else RankRaised
        report = _Report(ending=kind(f"Rank {rank}: {describe_bug(error)}"))
    pipe.send(report)
    sys.exit(0)


def _ignore_stop_signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
