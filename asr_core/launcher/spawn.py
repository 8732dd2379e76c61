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
from typing import Any

from asr_core.distributed import rendezvous
from asr_core.distributed.group import PeerLost
from asr_core.errors import BY_STATUS, Ended, Failed
from asr_core.launcher.endings import as_endings, describe_bug
from asr_core.launcher.settings import C
from asr_core.records import status
from asr_core.system import logs, processes

_GRACE_SECONDS = 10  # for the other ranks to notice that one has gone, and to record it


@dataclass
class _Child:
    rank: int
    process: BaseProcess
    pipe: Connection
    report: tuple[str, Any] | None = None  # "finished" and the result, or a status and a message


def spawn_ranks(task: Callable[[C], Any], cfg: C, *, writes_status: bool) -> Any:
    """Run `task` in `distributed.nproc` new processes; return rank 0's result."""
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
            stack.callback(signal.signal, number, signal.signal(number, forward))
        stack.callback(_kill, children)
        resource_tracker.ensure_running()  # it would unblock the signals below
        # The ranks inherit the mask, so a signal waits until they are ready for it.
        signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
        try:
            children += [_start(task, cfg, rank, folder) for rank in range(cfg.distributed.nproc)]
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
        if received:  # perhaps before there were ranks to tell
            forward(received[0], None)
        gone = _wait(children)
    reports = [child.report for child in children if child.report]
    if [how for how, _ in reports] == ["finished"] * len(children):
        return reports[0][1]
    known = status.read_status(exp_dir)
    ending = _ending(gone, {} if known == before else known)
    if writes_status and known.get("message") != str(ending):  # a rank may have met only an effect
        status.write_status_if_free(exp_dir, ending.status, str(ending))
    raise ending


def _start(task: Callable[[C], Any], cfg: C, rank: int, folder: str) -> _Child:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(
        target=_rank_main, args=(task, cfg, rank, folder, os.getpid(), theirs)
    )
    process.start()
    theirs.close()
    return _Child(rank, process, ours)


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
    report: tuple[str, Any]
    try:
        processes.stop_on_signals()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
        with as_endings():
            report = ("finished", task(cfg))
    except Ended as ending:
        report = ("lost" if isinstance(ending, PeerLost) else ending.status, str(ending))
    except Exception as error:
        traceback.print_exc()
        report = ("failed", f"Rank {rank}: {describe_bug(error)}")
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    pipe.send(report)
    sys.exit(0)


def _wait(children: Sequence[_Child]) -> list[_Child]:
    """Wait for all, or for a grace period after one has ended early; return those that ended."""
    gone: list[_Child] = []
    deadline = None
    while alive := [child for child in children if child not in gone]:
        if deadline is not None and time.monotonic() > deadline:
            break
        wait([child.process.sentinel for child in alive], timeout=0.2)
        for child in alive:
            has_exited = child.process.exitcode is not None
            with suppress(EOFError):
                if child.report is None and child.pipe.poll():
                    child.report = child.pipe.recv()
            # One that has said why it ends is not waited for: its exit may hang on the others.
            if has_exited or (child.report and child.report[0] != "finished"):
                gone.append(child)
                if deadline is None and (child.report is None or child.report[0] != "finished"):
                    deadline = time.monotonic() + _GRACE_SECONDS
                    for other in alive:
                        other.process.terminate()
    return gone


def _ending(gone: Sequence[_Child], known: dict[str, Any]) -> Ended:
    """The first cause, given the status that the ranks have left. The lost know the least."""
    for child in gone:
        if child.report is None:
            if child.process.exitcode == Failed.exit_code and known.get("status") == "failed":
                return Failed(known["message"])  # the watchdog's last words
            how = processes.describe_exit(child.process.exitcode)
            return Failed(f"Rank {child.rank} (pid {child.process.pid}) {how}.")
        if child.report[0] in BY_STATUS:
            return BY_STATUS[child.report[0]](child.report[1])
    lost = (child.report[1] for child in gone if child.report and child.report[0] == "lost")
    return Failed(next(lost, "A rank did not end."))


def _kill(children: Sequence[_Child]) -> None:
    for child in children:
        child.process.kill()
        child.process.join(timeout=_GRACE_SECONDS)
