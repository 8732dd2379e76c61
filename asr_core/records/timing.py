"""Where the time of an update goes, and what to do if too little of it goes to the device."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from asr_core.records.curves import PARTS

_WARM_UP_UPDATES = 3
_WINDOW_UPDATES = 20
_MAX_GPU_IDLE_SHARE = 0.25
_MAX_CPU_IDLE_SHARE = 0.5  # On a CPU, loading is work for the same cores, and no mere wait.


def split_update_time(wall_seconds: float, by_rank: list[dict[str, float]]) -> dict[str, float]:
    """Return an update's `<part>_seconds` metrics, for the rank that the others have waited for.

    `by_rank` has each rank's seconds in all parts but `host`, which is the rest of `wall_seconds`.
    """
    slowest = min(by_rank, key=lambda parts: parts["reduction"])
    parts = slowest | {"host": max(0.0, wall_seconds - sum(slowest.values()))}
    return {f"{part}_seconds": round(parts[part], 6) for part in PARTS}


class Adviser:
    """A monitor that says once what starves the device, if anything does over a window of updates.

    Args:
        device: The device that trains.
        workers: The number of loader workers of each rank.
        cores: The number of cores of each rank.
        ranks: The world size.
    """

    def __init__(self, device: torch.device, workers: int, cores: int, ranks: int) -> None:
        self._is_gpu = device.type == "cuda"
        self._workers = workers
        self._cores = cores
        self._ranks = ranks
        self._num_updates = -_WARM_UP_UPDATES
        self._has_advised = False
        self._sums: Counter[str] = Counter()

    def advise(self, metrics: Mapping[str, Any]) -> str | None:
        """Take the `metrics` of each update, and return the advice to log when there is any."""
        self._num_updates += 1
        if self._has_advised or self._num_updates <= 0:
            return None
        self._sums.update({part: metrics[f"{part}_seconds"] for part in PARTS})
        self._sums["micro_batches"] += metrics["micro_batches"]
        if self._num_updates % _WINDOW_UPDATES:
            return None
        sums = self._sums
        self._sums = Counter()
        # A CPU is its own host, and its ranks are few, so only loading can starve it.
        causes = ("loading", "host", "reduction") if self._is_gpu else ("loading",)
        idle = sum(sums[part] for part in causes) / sum(sums[part] for part in PARTS)
        if idle < (_MAX_GPU_IDLE_SHARE if self._is_gpu else _MAX_CPU_IDLE_SHARE):
            return None
        self._has_advised = True
        cause = max(causes, key=lambda part: sums[part])
        is_split = sums["micro_batches"] >= 2 * self._ranks * _WINDOW_UPDATES
        return (
            f"The {'GPU' if self._is_gpu else 'model'} is starved: it waits for {idle:.0%} of the "
            f"time, mostly for {self._describe_cause(cause, is_split)}."
        )

    def _describe_cause(self, cause: str, is_split: bool) -> str:
        if cause == "loading":
            remedy = "Raise data.num_workers"
            if self._workers >= self._cores - 1:
                remedy = "Give the job more cores"
            return (
                f"data (loader workers: {self._workers}; cores for each rank: {self._cores}). "
                f"{remedy}, or move the audio to faster storage"
            )
        if cause == "reduction":
            return "the other ranks. Raise train.batch_seconds, or use fewer machines"
        if is_split:
            return (
                "the host, as each update is cut into small micro-batches. Allow more memory, or "
                "raise train.micro_batch_seconds"
            )
        return (
            "the host, which takes longer to launch the work than the GPU to do it. Raise "
            "train.batch_seconds, or use fewer GPUs"
        )
