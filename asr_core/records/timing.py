"""Where the time of an update goes, and what to do if too little of it goes to the device."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

PARTS = ("loading", "host", "device", "reduction", "optimizer")
_WARM_UP_UPDATES, _JUDGED_UPDATES = 3, 20
_STARVED_SHARE = 0.25
_STARVED_SHARE_OF_A_CPU = 0.5  # where loading is work for the same cores, and no mere wait


def split(wall_seconds: float, by_rank: list[dict[str, float]]) -> dict[str, float]:
    """The metrics of the rank that the others have waited for. `host` is all that is left."""
    slowest = min(by_rank, key=lambda parts: parts["reduction"])
    parts = slowest | {"host": max(0.0, wall_seconds - sum(slowest.values()))}
    return {f"{part}_seconds": round(parts[part], 6) for part in PARTS}


class Adviser:
    """Says once what starves the device, if anything does over a stretch of updates."""

    def __init__(self, device: torch.device, workers: int, cores: int, ranks: int) -> None:
        self._is_gpu = device.type == "cuda"
        self._workers, self._cores, self._ranks = workers, cores, ranks
        self._updates, self._has_spoken = -_WARM_UP_UPDATES, False
        self._sums: Counter[str] = Counter()

    def advice(self, metrics: Mapping[str, Any]) -> str | None:
        """Call this with the metrics of each update."""
        self._updates += 1
        if self._has_spoken or self._updates <= 0:
            return None
        self._sums.update({part: metrics[f"{part}_seconds"] for part in PARTS})
        self._sums["micro_batches"] += metrics["micro_batches"]
        if self._updates % _JUDGED_UPDATES:
            return None
        sums, self._sums = self._sums, Counter()
        # A CPU is its own host, and its ranks are few, so only loading can starve it.
        causes = ("loading", "host", "reduction") if self._is_gpu else ("loading",)
        total, cause = sum(sums[part] for part in PARTS), max(causes, key=sums.__getitem__)
        idle = sum(sums[part] for part in causes) / total
        if idle < (_STARVED_SHARE if self._is_gpu else _STARVED_SHARE_OF_A_CPU):
            return None
        self._has_spoken = True
        is_split = sums["micro_batches"] >= 2 * self._ranks * _JUDGED_UPDATES
        return (
            f"The {'GPU' if self._is_gpu else 'model'} is starved: it waits for {idle:.0%} of the "
            f"time, mostly for {self._remedy(cause, is_split)}."
        )

    def _remedy(self, cause: str, is_split: bool) -> str:
        if cause == "loading":
            more = "Raise data.num_workers"
            if self._workers >= self._cores - 1:
                more = "Give the job more cores"
            return (
                f"data (loader workers: {self._workers}; cores for each rank: {self._cores}). "
                f"{more}, or move the audio to faster storage"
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
