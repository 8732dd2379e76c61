"""One rank's utterances for one update or evaluation, and what became of each."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asr_core.data.batch import Example
from asr_core.data.manifest import Manifest
from asr_core.data.plan import Item
from asr_core.data.reader import Reader, Unreadable
from asr_core.data.workers import Loaded
from asr_core.errors import Refused
from asr_core.memory.cost import costliest_first, share_out
from asr_core.trainer.crashes import HISTORY
from asr_core.trainer.rank import Rank


class SetAside(NamedTuple):
    utterance: str
    cause: str  # unreadable, too_long, out_of_memory, non_finite or crash
    reason: str


class Share:
    """Examples come from the workers' head start, or else are read when they are needed."""

    def __init__(self, rank: Rank, reader: Reader, items: Sequence[Item], place: str) -> None:
        self._rank, self._reader = rank, reader
        self.manifest: Manifest = reader.manifest
        self.careful = rank.guard.is_careful(place)
        self.loaded: Loaded = {}
        self.reading_seconds = 0.0
        self.set_aside: dict[Item, SetAside] = {}
        if self.careful:  # so that a death can be put down to one utterance
            mine = list(items) if rank.group.is_main else []
        else:
            mine = share_out(items, rank.group.size)[rank.group.rank]
        self._items = costliest_first(mine)
        if isolated := rank.guard.isolated:
            for item in mine:
                if self.manifest.id(item.row) in isolated:
                    self.drop(item, "crash", f"it has killed the process (see {HISTORY})")

    @property
    def items(self) -> list[Item]:
        """Those still in play, costliest first."""
        return [item for item in self._items if item not in self.set_aside]

    def drop(self, item: Item, cause: str, reason: str) -> None:
        self.set_aside[item] = SetAside(self.manifest.id(item.row), cause, reason)

    def examples(self, items: Sequence[Item]) -> dict[Item, Example]:
        """Load `items`, setting aside those that are unreadable."""
        examples = {}
        for item in items:
            self._rank.tick()
            result = self.loaded.get(item)
            # A worker may have found the storage gone a while ago, so look again.
            if result is None or (isinstance(result, Unreadable) and result.storage_gone):
                started = time.perf_counter()
                result = self._reader.read(item, self._rank.tick)
                self.reading_seconds += time.perf_counter() - started
            if isinstance(result, Unreadable):
                if result.storage_gone:
                    raise Refused(
                        f"Most of the audio cannot be read any more ({result.reason}). Restore "
                        "the storage, or correct data.corpus_dir."
                    )
                self.drop(item, "unreadable", result.reason)
            elif not np.isfinite(result.features).all():
                self.drop(item, "non_finite", "its audio gives features that are not finite")
            else:
                examples[item] = result
                if result.recovered_from:
                    message = f"Read {result.id} after a retry: {result.recovered_from}"
                    self._rank.report("io_retry", message, utterance=result.id)
        return examples
