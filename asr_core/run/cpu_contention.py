"""Confining a CPU run's threads to the free cores of a machine that other processes keep busy.

Each operation waits for its slowest thread, so one that queues for a busy core holds up the rest,
which spin meanwhile. Confined to the cores that are really free, they take turns instead. Fewer
threads would do as well, but would round differently, and a resume would no longer be exact.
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

_POLL_SECONDS = 0.5
_MIN_FREE_CORES_PER_THREAD = 0.75


class _Usage(NamedTuple):
    """Cumulative seconds: of the wall clock, of this process, and of all processes by core."""

    wall: float
    process: float
    by_core: dict[int, float]

    @classmethod
    def measure(cls, cores: set[int]) -> "_Usage":
        nice_weight = 1 if os.nice(0) > 0 else 0  # Niced processes yield to all others.
        by_core = {
            core: times.user + times.system + nice_weight * times.nice
            for core, times in enumerate(psutil.cpu_times(percpu=True))
            if core in cores
        }
        return cls(time.monotonic(), time.process_time(), by_core)


def choose_cores(
    loads: dict[int, float], own_load: float, thread_count: int, current: set[int]
) -> set[int]:
    """Return the cores to run on: all if enough are free, or else the least loaded ones.

    Args:
        loads: The fraction of the time for which each allowed core was busy.
        own_load: The part of those loads that this process has caused, in cores.
        thread_count: The number of torch's threads.
        current: The cores that this process runs on at present.
    """
    free = len(loads) - (sum(loads.values()) - own_load)
    if free >= _MIN_FREE_CORES_PER_THREAD * min(thread_count, len(loads)):
        return set(loads)

    def taken_by_others(core: int) -> float:
        return loads[core] - own_load / len(current) if core in current else loads[core]

    count = max(1, math.floor(free + 0.25))
    return set(sorted(loads, key=taken_by_others)[:count])


@contextmanager
def adapt_affinity(device: torch.device, *, is_capped: bool = False) -> Iterator[None]:
    """Adapt the CPU affinity to the machine's load during the block, if `device` is a CPU.

    Enter this after starting the loader workers, which keep all cores. It does nothing if the
    host's memory `is_capped`, since OpenMP exits if a thread cannot start.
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
    current = allowed
    before = _Usage.measure(allowed)
    if before.by_core.keys() != allowed:  # A container may number its cores differently.
        return
    coin = random.Random()
    with ExitStack() as confinement:
        while not done.wait(_POLL_SECONDS):
            now = _Usage.measure(allowed)
            seconds = now.wall - before.wall
            loads = {core: (x - before.by_core[core]) / seconds for core, x in now.by_core.items()}
            own_load = (now.process - before.process) / seconds
            wanted = choose_cores(loads, own_load, thread_count, current)
            before = now
            # Two runs on one core would otherwise follow each other to the next, for ever.
            if wanted == current or (len(wanted) == len(current) and coin.random() < 0.5):
                continue
            if current == allowed:
                confinement.enter_context(_without_spinning(len(allowed)))
                confinement.callback(_set_affinity, allowed)
            if wanted == allowed:
                confinement.close()
            else:
                _set_affinity(wanted)
            current = wanted


def _set_affinity(cores: set[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(OSError):  # The thread has ended, or the job has lost those cores.
            os.sched_setaffinity(thread.id, cores)


@contextmanager
def _without_spinning(core_count: int) -> Iterator[None]:
    """Park more OpenMP threads than there are cores, which makes all of them hardly spin.

    GOMP_SPINCOUNT would hold for the process's whole life, and cost speed on an idle machine.
    """
    released = threading.Event()

    def park() -> None:
        do_nothing = ctypes.CDLL(None).getpid
        _load_torch_library().GOMP_parallel(do_nothing, None, core_count + 1, 0)
        released.wait()  # The team lasts as long as the thread that has made it.

    keeper = threads.start(park, "parked")
    try:
        yield
    finally:
        released.set()
        keeper.join()


def _has_openmp() -> bool:
    return hasattr(_load_torch_library(), "GOMP_parallel")


def _load_torch_library() -> ctypes.CDLL:
    """Return torch's library, whose symbols include those of the OpenMP that it has loaded."""
    return ctypes.CDLL(torch._C.__file__)
