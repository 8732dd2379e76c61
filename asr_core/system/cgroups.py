"""The job's share of the machine, which a container or a scheduler limits by control groups."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
_UNIFIED = ""  # Version 2 has one hierarchy, whose list of controllers is empty.
_MEMORY_FILES = {
    _UNIFIED: ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}
_QUOTA_FILES = {_UNIFIED: ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def available_bytes() -> int:
    """Return the least memory that the machine or any control group of this process has left."""
    available = [int(psutil.virtual_memory().available)]
    for controller, (limit_file, usage_file) in _MEMORY_FILES.items():
        for folder in _group_folders(controller):
            with suppress(OSError, ValueError, KeyError):  # There is no such group, or no limit.
                lines = (folder / "memory.stat").read_text().splitlines()
                stats = dict(line.split() for line in lines)
                used = int((folder / usage_file).read_text()) - int(stats["inactive_file"])
                available.append(int((folder / limit_file).read_text()) - used)
    return min(available)


def usable_cores(affinities: Sequence[Collection[int]] = ()) -> int:
    """Return this process's share of the cores, given the `affinities` of its machine's ranks."""
    affinity = os.sched_getaffinity(0)
    affinities = affinities or [affinity]
    ranks_per_core = [sum(core in cores for cores in affinities) for core in affinity]
    by_affinity = sum(1 / max(1, num_ranks) for num_ranks in ranks_per_core)
    by_quota = _quota() / len(affinities)
    return max(1, math.floor(min(by_affinity, by_quota) + 1e-6))


def _quota() -> float:
    """Return the processor time that the job may use, in cores."""
    quotas = [math.inf]
    for controller, names in _QUOTA_FILES.items():
        for folder in _group_folders(controller):
            with suppress(OSError, ValueError):  # There is no such group, or its quota is "max".
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def _group_folders(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's control group, and that of each group above it."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                for level in (Path(group), *Path(group).parents):
                    yield Path(_ROOT, controller, *level.parts[1:])
