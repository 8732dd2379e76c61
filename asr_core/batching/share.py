"""One rank's utterances for one update or evaluation, and what becomes of each."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from asr_core.batching.cost import Cost
from asr_core.batching.joining import Joiner
from asr_core.data.load.batch import Examples
from asr_core.data.load.loading import Loaded, load
from asr_core.data.load.plan import Item
from asr_core.data.load.reader import Reader
from asr_core.data.load.workers import WorkerLost, Workers, default_num_workers
from asr_core.distributed.group import Group
from asr_core.errors import Failed
from asr_core.run.crashes import CrashLog
from asr_core.run.history import HISTORY_FILE
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory


class SetAside(NamedTuple):
    """An utterance that was left out, with the kind of cause and the reason in words."""

    utterance: str
    cause: str  # unreadable, too_long, out_of_memory, non_finite or crash
    reason: str


def start_workers(
    readers: Sequence[Reader], count: int | None, timeout: float, group: Group, memory: Memory
) -> Workers:
    """Start the loader workers. Call this before the cap is applied and the model is built.

    Args:
        readers: All the readers that the workers will be asked to use.
        count: The number of workers, or None to choose it by the device and the cores.
        timeout: The seconds that a worker may spend on one file.
        group: The ranks of the job.
        memory: The memory of this rank.
    """
    if not memory.host_is_uncapped:  # Under a cap, importing the resampler could hang.
        for reader in readers:
            reader.load_resampler()
    if count is None:
        count = default_num_workers(group.device, group.cores, torch.get_num_threads())
    return Workers(readers, count, timeout, group.device, receives_ahead=memory.host_is_uncapped)


class Loader:
    """The source of this rank's shares of one data set, which also reads them."""

    def __init__(
        self,
        reader: Reader,
        workers: Workers,
        cost: Cost,
        *,
        group: Group,
        crashes: CrashLog,
        heartbeat: Callable[[], None],
        report: Report,
        joiner: Joiner | None = None,
    ) -> None:
        self.reader = reader
        self.manifest = reader.manifest
        self.cost = cost
        self.joiner = joiner
        self.prefetch_reader = reader  # The workers use this reader from the next `read_ahead` on.
        self._workers_reader = reader
        self._workers = workers
        self._group = group
        self._crashes = crashes
        self._heartbeat = heartbeat
        self._report = report

    def share(self, items: Sequence[Item], place: str) -> "RankBatch":
        """Return this rank's part of `items`, with isolated utterances already set aside.

        `place` is the name of the work in the crash log.
        """
        group = self._group
        items = self._join(items, place)
        one_by_one = self._crashes.needs_one_by_one(place)
        if one_by_one:  # Rank 0 runs them all, so that a death can be traced to one utterance.
            assigned = self.cost.costliest_first(items) if group.is_main else []
        else:
            assigned = self.cost.split_among_ranks(items, group.size)[group.rank]
        share = RankBatch(self, assigned, one_by_one=one_by_one)
        isolated = self._crashes.isolated
        if isolated:
            for item in assigned:
                since = isolated.get(self.manifest.id(item.row))
                if since and not _has_changed(self.manifest.audio_path(item.row), since):
                    share.drop(item, "crash", f"it has killed the process (see {HISTORY_FILE})")
        return share

    def _join(self, items: Sequence[Item], place: str) -> Sequence[Item]:
        """Join `items` into windows, unless one that kills the process is sought, or known."""
        if self.joiner is None or self._crashes.has_suspect(place):
            return items
        isolated = self._crashes.isolated
        single = [x for x in items if isolated and self.manifest.id(x.row) in isolated]
        return [*single, *self.joiner.join([x for x in items if x not in single])]

    def read_ahead(self, shares: Iterator["RankBatch"]) -> None:
        """Have the workers prefetch `shares`. Each must then call `take_prefetched`, in order."""
        self._workers_reader = self.prefetch_reader
        self._workers.follow(
            self.prefetch_reader, ([] if x.one_by_one else x.items for x in shares)
        )

    def take(self) -> Loaded | None:
        """Return the next share that the workers have prefetched, if they have."""
        try:
            return self._workers.take(self._heartbeat, self._report_replacement)
        except WorkerLost as error:
            self._crashes.close(as_death=True)
            message = f"On rank {self._group.rank}, {error}. Replacing it has not helped."
            raise Failed(message) from error

    @property
    def has_new_reader(self) -> bool:
        """True if `prefetch_reader` has changed since the last `read_ahead`."""
        return self.prefetch_reader is not self._workers_reader

    def read(self, items: Sequence[Item], reader: Reader | None = None) -> Loaded:
        """Read `items` in this process, with `reader` or else with the loader's own."""
        pinned = self._group.device.type == "cuda"
        return load(reader or self.reader, items, self._heartbeat, pinned=pinned)

    def _report_replacement(self, loss: WorkerLost) -> None:
        self._report("worker_replaced", f"The {loss}. A new one takes over.")

    def report_taken_apart(self, window: Item, reason: str) -> None:
        """Report that the utterances of `window` are trained singly, for that `reason`."""
        name = self.manifest.id(window.row)
        message = f"The window that begins with {name} is taken apart: {reason}."
        self._report("window_taken_apart", message, utterance=name)

    def report_retry(self, item: Item, problem: str) -> None:
        """Report that `item` could be read only after a retry, and the `problem` before that."""
        name = self.manifest.id(item.row)
        self._report("io_retry", f"Read {name} after a retry: {problem}", utterance=name)


def _has_changed(path: Path, since: float) -> bool:
    try:
        return path.stat().st_ctime > since  # Unlike mtime, a copy does not preserve ctime.
    except OSError:
        return False


class RankBatch:
    """The utterances of one rank, which the workers prefetch or which are read on demand."""

    def __init__(self, loader: Loader, items: list[Item], *, one_by_one: bool) -> None:
        self._loader = loader
        self._items = items
        self.one_by_one = one_by_one
        self.loaded: Loaded | None = None
        self.loading_seconds = 0.0
        self.set_aside: dict[Item, SetAside] = {}
        self.ids: dict[Item, str] = {}  # With these, a committed update needs no manifest.

    @property
    def items(self) -> list[Item]:
        """The utterances that have not been set aside, costliest first."""
        return [item for item in self._items if item not in self.set_aside]

    @property
    def utterances(self) -> list[Item]:
        """The same as `items`, but with each window's utterances in its place."""
        return [each for item in self.items for each in item.utterances]

    def subset(self, items: list[Item]) -> "RankBatch":
        """Return a view with only `items`. What it sets aside shows in this share too."""
        part = copy.copy(self)
        part._items = items
        return part

    def drop(self, item: Item, cause: str, reason: str) -> None:
        """Set `item` aside, with a `cause` and a `reason` as in `SetAside`.

        A window is taken apart instead, so that only an utterance which is at fault is lost.
        """
        if item.layout is None:
            self.set_aside[item] = SetAside(self._loader.manifest.id(item.row), cause, reason)
        else:
            self._loader.report_taken_apart(item, reason)
            others = [each for each in self._items if each != item]
            self._items = self._loader.cost.costliest_first([*others, *item.utterances])

    def take_prefetched(self) -> None:
        """Take what the workers have prefetched for this share, and wait for it if need be."""
        started = time.perf_counter()
        self.loaded = self._loader.take()
        self.loading_seconds += time.perf_counter() - started

    def examples(
        self, items: Sequence[Item], *, or_samples: bool = False
    ) -> tuple[list[Item], Examples] | None:
        """Return the usable ones of `items` and their examples, or None. Set the rest aside.

        With `or_samples` the examples may hold raw samples, of which the caller makes features.
        """
        loaded = self.loaded
        if loaded and loaded.examples and loaded.examples.deferred is not None and not or_samples:
            loaded = None
        if not loaded or not all(x in loaded.places or x in loaded.unusable for x in items):
            started = time.perf_counter()
            loaded = self._loader.read(items, self._loader.prefetch_reader if or_samples else None)
            self.loading_seconds += time.perf_counter() - started
        for item in items:
            if item in loaded.unusable:
                self.drop(item, *loaded.unusable[item])
            if item in loaded.recovered:
                self._loader.report_retry(item, loaded.recovered[item])
        usable = [item for item in items if item in loaded.places]
        if not usable or not loaded.examples:
            return None
        examples = loaded.examples.select([loaded.places[item] for item in usable])
        self.ids.update(zip(usable, examples.ids, strict=True))
        parts = (each for item in usable if item.layout is not None for each in item.utterances)
        self.ids.update((each, self._loader.manifest.id(each.row)) for each in parts)
        return usable, examples
