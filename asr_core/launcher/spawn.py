"""Starting the ranks of one machine, and ending them together."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from asr_core.distributed import rendezvous
from asr_core.distributed.group import PeerLost
from asr_core.errors import BY_STATUS, Ended, Failed
from asr_core.launcher.endings import describe_bug, translate_errors
from asr_core.launcher.settings import C
from asr_core.records import status
from asr_core.system import logs, processes

_GRACE_SECONDS = 10  # for the other ranks to notice that one has gone, and to record it


class _Report(NamedTuple):
    """What a rank tells its parent before it exits."""

    outcome: str  # "finished", "lost" if a peer has gone, or the status of its ending
    value: Any  # the task's result if it has finished, and otherwise a message


@dataclass
class _Child:
    rank: int
    process: BaseProcess
    pipe: Connection
    report: _Report | None = None

    @property
    def has_finished(self) -> bool:
        return self.report is not None and self.report.outcome == "finished"


def spawn_ranks(task: Callable[[C], Any], cfg: C, *, writes_status: bool) -> Any:
    """Run `task` on `cfg` in `distributed.nproc` new processes, and return rank 0's result.

    If any rank ends early, all are ended and the first cause is raised. With `writes_status` that
    cause also goes to `status.json`.
    """
    children: list[_Child] = []
    received: list[int] = []
    exp_dir = Path(cfg.exp_dir)
    before = status.read_status(exp_dir)

    def forward(number: int, frame: FrameType | None) -> None:
        received.append(number)
        for child in children:
            child.process.terminate()

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="asr-ranks-"))
        for number in processes.STOP_SIGNALS:
            previous = signal.signal(number, forward)
            stack.callback(signal.signal, number, previous)
        stack.callback(_kill_ranks, children)
        resource_tracker.ensure_running()  # Started later, it would unblock the signals.
        # The ranks inherit the mask, so a signal waits until they are ready for it.
        signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
        try:
            for rank in range(cfg.distributed.nproc):
                children.append(_start_rank(task, cfg, rank, folder))
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
        if received:  # The signal may have come before there were ranks to tell.
            forward(received[0], None)
        ended = _wait_for_ranks(children)
    if children[0].report and all(child.has_finished for child in children):
        return children[0].report.value
    recorded = status.read_status(exp_dir)
    ending = _find_first_cause(ended, {} if recorded == before else recorded)
    # What a rank has recorded may be only a consequence of the first cause.
    if writes_status and recorded.get("message") != str(ending):
        status.write_status_if_free(exp_dir, ending.status, str(ending))
    raise ending


def _start_rank(task: Callable[[C], Any], cfg: C, rank: int, folder: str) -> _Child:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(
        target=_rank_main, args=(task, cfg, rank, folder, os.getpid(), sender)
    )
    process.start()
    sender.close()
    return _Child(rank, process, receiver)


def _rank_main(
    task: Callable[[C], Any], cfg: C, rank: int, folder: str, parent: int, pipe: Connection
) -> None:
    processes.die_with_parent(parent)
    size = str(cfg.distributed.nproc)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ[rendezvous.STORE_FILE] = os.path.join(folder, "store")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logs.log_to_screen(rank)
    gc.freeze()
    try:
        processes.stop_on_signals()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
        with translate_errors():
            report = _Report("finished", task(cfg))
    except Ended as ending:
        report = _Report("lost" if isinstance(ending, PeerLost) else ending.status, str(ending))
    except Exception as error:
        traceback.print_exc()
        report = _Report("failed", f"Rank {rank}: {describe_bug(error)}")
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    pipe.send(report)
    sys.exit(0)


def _wait_for_ranks(children: Sequence[_Child]) -> list[_Child]:
    """Wait for all ranks, or for a grace period after one ends early. Return those that ended."""
    ended: list[_Child] = []
    deadline = None
    while alive := [child for child in children if child not in ended]:
        if deadline is not None and time.monotonic() > deadline:
            break
        wait([child.process.sentinel for child in alive], timeout=0.2)
        for child in alive:
            has_exited = child.process.exitcode is not None
            with suppress(EOFError):
                if child.report is None and child.pipe.poll():
                    child.report = child.pipe.recv()
            # A rank that has reported an error is not waited for: its exit may hang on the others.
            if has_exited or (child.report and not child.has_finished):
                ended.append(child)
                if deadline is None and not child.has_finished:
                    deadline = time.monotonic() + _GRACE_SECONDS
                    for other in alive:
                        other.process.terminate()
    return ended


def _find_first_cause(ended: Sequence[_Child], recorded: dict[str, Any]) -> Ended:
    """Return the ending of the job, given the status that its ranks have `recorded`."""
    for child in ended:
        if child.report is None:
            if child.process.exitcode == Failed.exit_code and recorded.get("status") == "failed":
                return Failed(recorded["message"])  # The watchdog has ended the rank.
            how = processes.describe_exit(child.process.exitcode)
            return Failed(f"Rank {child.rank} (pid {child.process.pid}) {how}.")
        if child.report.outcome in BY_STATUS:
            return BY_STATUS[child.report.outcome](child.report.value)
    # A rank that has only lost a peer knows the least.
    for child in ended:
        if child.report and child.report.outcome == "lost":
            return Failed(child.report.value)
    return Failed("A rank did not end.")


def _kill_ranks(children: Sequence[_Child]) -> None:
    for child in children:
        child.process.kill()
        child.process.join(timeout=_GRACE_SECONDS)
