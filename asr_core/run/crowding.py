"""Keeping a CPU run's threads together on a machine that others keep busy.

Each operation waits for its slowest thread, so one that queues for a busy core holds up all, and
they spin meanwhile. On as many cores as are really free, they take turns instead. Fewer threads
would do as well, but would round differently, and a resume would no longer be exact.
"""

import ctypes
import math
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import psutil
import torch

from asr_core.system import threads

_LOOK_SECONDS = 0.5
_CROWDED = 0.75  # with fewer free cores than this for each thread


class _Usage(NamedTuple):
    """Seconds: on the clock, of this process, and of all processes on each core."""

    wall: float
    own: float
    by_core: dict[int, float]

    @classmethod
    def so_far(cls, cores: set[int]) -> "_Usage":
        nice_weight = 1 if os.nice(0) > 0 else 0  # nice processes give way to all others
        by_core = {
            core: times.user + times.system + nice_weight * times.nice
            for core, times in enumerate(psutil.cpu_times(percpu=True))
            if core in cores
        }
        return cls(time.monotonic(), time.process_time(), by_core)


def cores_to_take(
    loads: dict[int, float], own_load: float, thread_count: int, held: set[int]
) -> set[int]:
    """`loads` has the share of the time for which each core was busy, with `own_load` among it."""
    free = len(loads) - (sum(loads.values()) - own_load)
    if free >= _CROWDED * min(thread_count, len(loads)):
        return set(loads)

    def taken_by_others(core: int) -> float:
        return loads[core] - own_load / len(held) * (core in held)

    count = max(1, math.floor(free + 0.25))
    return set(sorted(loads, key=taken_by_others)[:count])


@contextmanager
def giving_way(device: torch.device, *, is_capped: bool = False) -> Iterator[None]:
    """Enter this after starting the loader workers, which keep all cores.

    Under a cap on the host's memory it does nothing: OpenMP exits if a thread cannot start.
    """
    thread_count = torch.get_num_threads()
    if device.type != "cpu" or thread_count == 1 or is_capped or not _has_openmp():
        yield
        return
    allowed = os.sched_getaffinity(0)
    done = threading.Event()
    watcher = threads.start(lambda: _watch(allowed, thread_count, done), "crowding")
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(allowed: set[int], thread_count: int, done: threading.Event) -> None:
    held = allowed
    before = _Usage.so_far(allowed)
    if before.by_core.keys() != allowed:  # a container may number its cores otherwise
        return
    coin = random.Random()
    with ExitStack() as gathered:
        while not done.wait(_LOOK_SECONDS):
            now = _Usage.so_far(allowed)
            seconds = now.wall - before.wall
            loads = {core: (x - before.by_core[core]) / seconds for core, x in now.by_core.items()}
            wanted = cores_to_take(loads, (now.own - before.own) / seconds, thread_count, held)
            before = now
            # Two runs on one core would otherwise follow each other to the next, for ever.
            if wanted == held or (len(wanted) == len(held) and coin.random() < 0.5):
                continue
            if held == allowed:
                gathered.enter_context(_without_spinning(len(allowed)))
                gathered.callback(_move_to, allowed)
            if wanted == allowed:
                gathered.close()
            else:
                _move_to(wanted)
            held = wanted


def _move_to(cores: set[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(OSError):  # it has ended meanwhile, or the job has lost those cores
            os.sched_setaffinity(thread.id, cores)


@contextmanager
def _without_spinning(core_count: int) -> Iterator[None]:
    """OpenMP's threads hardly spin while it has more of them than cores, so park some more.

    Its GOMP_SPINCOUNT would hold for the process's whole life, and cost speed on an idle machine.
    """
    released = threading.Event()

    def park() -> None:
        do_nothing = ctypes.CDLL(None).getpid
        _torchs_library().GOMP_parallel(do_nothing, None, core_count + 1, 0)
        released.wait()  # the team lasts as long as the thread that has made it

    keeper = threads.start(park, "parked")
    try:
        yield
    finally:
        released.set()
        keeper.join()


def _has_openmp() -> bool:
    return hasattr(_torchs_library(), "GOMP_parallel")


def _torchs_library() -> ctypes.CDLL:
    """Its symbols include those of the OpenMP that torch has loaded."""
    return ctypes.CDLL(torch._C.__file__)
