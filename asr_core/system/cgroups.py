"""What the job really has of the machine. A container or a scheduler may give it only a part."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_UNIFIED = ""  # how version 2 names its one hierarchy
_MEMORY_FILES = {
    _UNIFIED: ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}
_QUOTA_FILES = {_UNIFIED: ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def available_bytes() -> int:
    """The least of what the machine and each control group above this process have left."""
    available = [int(psutil.virtual_memory().available)]
    for controller, (limit, usage) in _MEMORY_FILES.items():
        for folder in _folders(controller):
            with suppress(OSError, ValueError, KeyError):  # no such group, or no limit
                figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - int(figures["inactive_file"])
                available.append(int((folder / limit).read_text()) - used)
    return min(available)


def usable_cores(affinities: Sequence[Collection[int]] = ()) -> int:
    """This process's part of the cores, given the affinities of all ranks on its machine."""
    mine = os.sched_getaffinity(0)
    everyone = affinities or [mine]
    by_affinity = sum(1 / max(1, sum(core in each for each in everyone)) for core in mine)
    return max(1, math.floor(min(by_affinity, _quota() / len(everyone)) + 1e-6))


def _quota() -> float:
    """The processor time that the job may use, in cores."""
    quotas = [math.inf]
    for controller, names in _QUOTA_FILES.items():
        for folder in _folders(controller):
            with suppress(OSError, ValueError):  # no such group, or "max"
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def _folders(controller: str) -> Iterator[Path]:
    """Those of this process's group, and of each above it."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controller in controllers.split(","):
                for level in (Path(own), *Path(own).parents):
                    yield Path(_ROOT, controller, *level.parts[1:])
