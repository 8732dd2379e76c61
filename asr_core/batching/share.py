"""One rank's utterances for one update or evaluation, and what became of each."""

import copy
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from asr_core.batching.cost import costliest_first, share_out
from asr_core.data.batch import Examples
from asr_core.data.loading import Loaded, load
from asr_core.data.manifest import Manifest
from asr_core.data.plan import Item
from asr_core.data.reader import Reader
from asr_core.data.workers import WorkerLost, Workers, default_count
from asr_core.errors import Failed
from asr_core.run.crashes import HISTORY
from asr_core.run.rank import Rank


class SetAside(NamedTuple):
    utterance: str
    cause: str  # unreadable, too_long, out_of_memory, non_finite or crash
    reason: str


def start_workers(rank: Rank, readers: Sequence[Reader]) -> Workers:
    """They last as long as the rank. Call this before the cap and the model."""
    count = rank.cfg.data.num_workers
    if count is None:
        count = default_count(rank.device, rank.group.cores, torch.get_num_threads())
    timeout = rank.cfg.distributed.timeout_seconds
    workers = Workers(readers, count, timeout, rank.device, receives_ahead=rank.memory.host_is_free)
    rank.callback(workers.close)
    return workers


class Share:
    """Examples come from the workers' head start, or else are read when they are needed."""

    def __init__(self, rank: Rank, reader: Reader, items: Sequence[Item], place: str) -> None:
        self._rank, self._reader = rank, reader
        self.manifest: Manifest = reader.manifest
        self.careful = rank.guard.is_careful(place)
        self.loaded: Loaded | None = None
        self.loading_seconds = 0.0
        self.set_aside: dict[Item, SetAside] = {}
        if self.careful:  # so that a death can be put down to one utterance
            self._items = costliest_first(items) if rank.group.is_main else []
        else:
            self._items = share_out(items, rank.group.size)[rank.group.rank]
        if isolated := rank.guard.isolated:
            for item in self._items:
                if self.manifest.id(item.row) in isolated:
                    self.drop(item, "crash", f"it has killed the process (see {HISTORY})")

    @property
    def items(self) -> list[Item]:
        """Those still in play, costliest first."""
        return [item for item in self._items if item not in self.set_aside]

    @property
    def for_workers(self) -> list[Item]:
        return [] if self.careful else self.items

    def part(self, items: list[Item]) -> "Share":
        """Some of the items, to be loaded by themselves. What it sets aside shows here too."""
        part = copy.copy(self)
        part._items = items
        return part

    def drop(self, item: Item, cause: str, reason: str) -> None:
        self.set_aside[item] = SetAside(self.manifest.id(item.row), cause, reason)

    def take_from(self, workers: Workers) -> None:
        """Wait for their next share, which should be `for_workers`."""
        started = time.perf_counter()
        try:
            self.loaded = workers.take(self._rank.tick)
        except WorkerLost as error:
            self._rank.guard.close(as_death=True)
            raise Failed(f"On rank {self._rank.group.rank}, {error}.") from error
        self.loading_seconds += time.perf_counter() - started

    def examples(self, items: Sequence[Item]) -> tuple[list[Item], Examples] | None:
        """Those of `items` that are usable, if any, and their examples. The rest are set aside."""
        loaded = self.loaded
        if not loaded or not all(x in loaded.places or x in loaded.unusable for x in items):
            started, pinned = time.perf_counter(), self._rank.device.type == "cuda"
            loaded = load(self._reader, items, self._rank.tick, pinned=pinned)
            self.loading_seconds += time.perf_counter() - started
        for item in filter(loaded.unusable.__contains__, items):
            self.drop(item, *loaded.unusable[item])
        for item in filter(loaded.recovered.__contains__, items):
            name = self.manifest.id(item.row)
            message = f"Read {name} after a retry: {loaded.recovered[item]}"
            self._rank.report("io_retry", message, utterance=name)
        usable = [item for item in items if item in loaded.places]
        if not usable or not loaded.examples:
            return None
        return usable, loaded.examples.select([loaded.places[item] for item in usable])
