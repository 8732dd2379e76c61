"""One rank's utterances for one update or evaluation, and what became of each."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from asr_core.batching.cost import Cost
from asr_core.data.load.batch import Examples
from asr_core.data.load.loading import Loaded, load
from asr_core.data.load.plan import Item
from asr_core.data.load.reader import Reader
from asr_core.data.load.workers import WorkerLost, Workers, default_count
from asr_core.distributed.group import Group
from asr_core.errors import Failed
from asr_core.run.crashes import CrashLog
from asr_core.run.history import HISTORY
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory


class SetAside(NamedTuple):
    utterance: str
    cause: str  # unreadable, too_long, out_of_memory, non_finite or crash
    reason: str


def start_workers(
    readers: Sequence[Reader], count: int | None, timeout: float, group: Group, memory: Memory
) -> Workers:
    """Call this before the cap and the model."""
    for reader in () if memory.host_is_free else readers:
        reader.load_resampler()
    if count is None:
        count = default_count(group.device, group.cores, torch.get_num_threads())
    return Workers(readers, count, timeout, group.device, receives_ahead=memory.host_is_free)


class Loader:
    """Gives this rank its shares of one data set, and reads them."""

    def __init__(
        self,
        reader: Reader,
        workers: Workers,
        cost: Cost,
        *,
        group: Group,
        crashes: CrashLog,
        tick: Callable[[], None],
        report: Report,
    ) -> None:
        self.reader, self.manifest, self.cost = reader, reader.manifest, cost
        self._workers, self._group, self._crashes = workers, group, crashes
        self._tick, self._report = tick, report
        self.ahead = self._followed = reader  # the workers' from the next `read_ahead` on

    def share(self, items: Sequence[Item], place: str) -> "Share":
        """This rank's part of `items`. `place` is what the crash log calls the work."""
        group, one_by_one = self._group, self._crashes.needs_one_by_one(place)
        if one_by_one:  # so that a death can be put down to one utterance
            mine = self.cost.costliest_first(items) if group.is_main else []
        else:
            mine = self.cost.share_out(items, group.size)[group.rank]
        share = Share(self, mine, one_by_one=one_by_one)
        if isolated := self._crashes.isolated:
            for item in mine:
                since = isolated.get(self.manifest.id(item.row))
                if since and not _has_changed(self.manifest.audio_path(item.row), since):
                    share.drop(item, "crash", f"it has killed the process (see {HISTORY})")
        return share

    def read_ahead(self, shares: Iterator["Share"]) -> None:
        """Set the workers on these, each of which must then `take_head_start` in turn."""
        self._followed = self.ahead
        self._workers.follow(self.ahead, ([] if x.one_by_one else x.items for x in shares))

    def take(self) -> Loaded | None:
        try:
            return self._workers.take(self._tick, self._report_replacement)
        except WorkerLost as error:
            self._crashes.close(as_death=True)
            message = f"On rank {self._group.rank}, {error}. Replacing it has not helped."
            raise Failed(message) from error

    @property
    def has_new_reader(self) -> bool:
        return self.ahead is not self._followed

    def read(self, items: Sequence[Item], reader: Reader | None = None) -> Loaded:
        pinned = self._group.device.type == "cuda"
        return load(reader or self.reader, items, self._tick, pinned=pinned)

    def _report_replacement(self, loss: WorkerLost) -> None:
        self._report("worker_replaced", f"The {loss}. A new one takes over.")

    def report_retry(self, item: Item, problem: str) -> None:
        name = self.manifest.id(item.row)
        self._report("io_retry", f"Read {name} after a retry: {problem}", utterance=name)


def _has_changed(path: Path, since: float) -> bool:
    try:
        return path.stat().st_ctime > since  # unlike mtime, a copy does not bring it along
    except OSError:
        return False


class Share:
    """Examples come from the workers' head start, or else are read when they are needed."""

    def __init__(self, loader: Loader, items: list[Item], *, one_by_one: bool) -> None:
        self._loader, self._items, self.one_by_one = loader, items, one_by_one
        self.loaded: Loaded | None = None
        self.loading_seconds = 0.0
        self.set_aside: dict[Item, SetAside] = {}
        self.ids: dict[Item, str] = {}  # so that a committed update needs the manifest no more

    @property
    def items(self) -> list[Item]:
        """Those still in play, costliest first."""
        return [item for item in self._items if item not in self.set_aside]

    def part(self, items: list[Item]) -> "Share":
        """Some of the items, to be loaded by themselves. What it sets aside shows here too."""
        part = copy.copy(self)
        part._items = items
        return part

    def drop(self, item: Item, cause: str, reason: str) -> None:
        self.set_aside[item] = SetAside(self._loader.manifest.id(item.row), cause, reason)

    def take_head_start(self) -> None:
        started = time.perf_counter()
        self.loaded = self._loader.take()
        self.loading_seconds += time.perf_counter() - started

    def examples(
        self, items: Sequence[Item], *, or_samples: bool = False
    ) -> tuple[list[Item], Examples] | None:
        """Those of `items` that are usable, if any, and their examples. The rest are set aside.

        With `or_samples`, the caller can make features of bare samples.
        """
        loaded = self.loaded
        if loaded and loaded.examples and loaded.examples.left_to_do is not None and not or_samples:
            loaded = None
        if not loaded or not all(x in loaded.places or x in loaded.unusable for x in items):
            started = time.perf_counter()
            loaded = self._loader.read(items, self._loader.ahead if or_samples else None)
            self.loading_seconds += time.perf_counter() - started
        for item in filter(loaded.unusable.__contains__, items):
            self.drop(item, *loaded.unusable[item])
        for item in filter(loaded.recovered.__contains__, items):
            self._loader.report_retry(item, loaded.recovered[item])
        usable = [item for item in items if item in loaded.places]
        if not usable or not loaded.examples:
            return None
        examples = loaded.examples.select([loaded.places[item] for item in usable])
        self.ids.update(zip(usable, examples.ids, strict=True))
        return usable, examples
