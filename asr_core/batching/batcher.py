"""Recovery from running out of memory. It uses no collective, so no other rank can hang on it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch

from asr_core.batching.budget import Budget
from asr_core.batching.share import Loader, RankBatch
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item, item_at
from asr_core.distributed.group import current_rank
from asr_core.errors import Ended, Refused, Stopped
from asr_core.layers.recompute import recomputing
from asr_core.run.crashes import CrashLog
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory
from asr_core.system.oom import is_onednn_failure, is_out_of_memory

_MAX_PAUSE_SECONDS = 4.0


class Work(Protocol):
    """The computation that a `Batcher` runs on each micro-batch."""

    phase: str  # the latest phase, such as "forward", for reports
    # If this is false, more layers will be trained later, and what fits now may not fit then.
    is_full_size: bool

    def run(self, items: list[Item], examples: Examples) -> None:
        """Process one micro-batch: the `items` of the plan, and their loaded `examples`."""

    def roll_back(self) -> bool:
        """Undo a failed `run`. Return True if that has undone the earlier ones as well."""


class Batcher:
    """The runner of a loader's shares, in micro-batches that fit.

    After an OOM it tries smaller micro-batches, and then activation checkpointing. Then it sets the
    utterance aside if that is too large, or else waits for memory.

    Args:
        loader: The source of the shares.
        probe: A function that runs synthetic utterances of the given sizes.
        max_seconds: The most padded audio in one micro-batch.
        wait_seconds: How long to wait for memory that something else has taken.
        work: TRAINING or VALIDATION, the name of this work in the crash history.
        memory: The memory of this rank.
        crashes: The crash log, which is told of each attempt.
        heartbeat: A function to call before each attempt.
        report: A function that reports incidents.
    """

    def __init__(
        self,
        loader: Loader,
        probe: Callable[[Sequence[Item]], None],
        *,
        max_seconds: float,
        wait_seconds: float,
        work: str,
        memory: Memory,
        crashes: CrashLog,
        heartbeat: Callable[[], None],
        report: Report,
    ) -> None:
        self.loader = loader
        self.cost = loader.cost
        self.budget = Budget(loader.cost)
        self.shortest = item_at(loader.manifest, int(loader.manifest.milliseconds.argmin()))
        self.retries = 0
        self.max_seconds = max_seconds
        self._probe = probe
        self._wait_seconds = wait_seconds
        self._work = work
        self._memory = memory
        self._crashes = crashes
        self._heartbeat = heartbeat
        self._report = report
        self._was_limited = False
        self._last_error = ""

    @property
    def limit(self) -> float:
        """The highest cost that a micro-batch may have, by earlier OOMs and crashes."""
        return min(self.budget.limit, self.ceiling)

    @property
    def ceiling(self) -> float:
        """The part of `limit` that crashes have set."""
        return self._crashes.ceiling(self._work)

    def first_micro_batch(self, items: Sequence[Item]) -> list[Item]:
        """Return as many of the leading `items` as the limits allow, and one at least."""
        return self.cost.first_micro_batch(items, self.limit, self.max_seconds)

    def micro_batches(self, items: list[Item]) -> Iterator[list[Item]]:
        """Cut `items` into consecutive micro-batches, under the present limits."""
        return self.cost.micro_batches(items, self.limit, self.max_seconds)

    def run(self, share: RankBatch, work: Work, *, singly: bool = False) -> None:
        """Put each utterance of `share` through `work`, or set it aside.

        With `singly`, each micro-batch has one utterance.
        """
        done: set[Item] = set()
        failures_alone: Counter[Item] = Counter()
        waited = 0.0
        # The share is asked each time, since a window that is taken apart adds to its items.
        while pending := [item for item in share.items if item not in done]:
            batch = pending[:1] if singly or share.one_by_one else self.first_micro_batch(pending)
            recompute = share.one_by_one or self.cost.of(batch) > self.limit
            if self._attempt(share, work, batch, recompute):
                self._was_limited = self._was_limited or self._limit_splits(pending)
                done.update(batch)
                continue
            item = batch[0]
            if len(batch) > 1 or not recompute:
                self.budget.record_failure(batch)
            elif share.loaded:
                share.loaded = None  # Free the share, and read it again a micro-batch at a time.
            elif self._is_too_large(item):
                # It must fail twice, as a shortage may have ended between failure and probe.
                failures_alone[item] += 1
                if failures_alone[item] == 2:
                    share.drop(item, "out_of_memory", f"its {item.seconds:.1f} s do not fit alone")
            else:
                waited += self._wait(waited, item)
            if work.roll_back():
                done.clear()

    def end_evaluation(self, items: list[Item]) -> None:
        """Close the evaluation of `items`, and double the limit if it split them without an OOM.

        Evaluations are too rare for the slow growth that suits updates.
        """
        if not self.retries and items and self._limit_splits(items):
            self.budget.double()
        self.retries = 0

    def end_update(self) -> int:
        """Close an update, and return its number of retries."""
        if self._was_limited and not self.retries:
            self.budget.record_split()
        retries = self.retries
        self.retries = 0
        self._was_limited = False
        return retries

    def fits(self, items: Sequence[Item], *, recompute: bool) -> bool:
        """Return whether a synthetic batch with the sizes of `items` fits now.

        `recompute` turns activation checkpointing on.
        """
        self._crashes.record_micro_batch(self.cost.of(items))
        with recomputing(recompute):
            error = self.catch_oom(lambda: self._probe(items), with_margin=self._is_unproven(items))
        return error is None

    def can_load(self, item: Item) -> bool:
        """Return whether there is memory to read the audio of `item` now."""
        read = partial(replace(self.loader.reader, retry_seconds=0).read, item, self._heartbeat)
        return self.catch_oom(read, with_margin=self._is_unproven([item])) is None

    def explain_shortage(self) -> Refused:
        """Return the refusal for a model beside which not even the shortest utterance fits."""
        memory = self._memory
        return Refused(
            f"The model cannot fit on rank {current_rank()}: with its gradients and "
            f"optimizer state {memory.used_mb():.0f} MB are in use, of {memory.describe_limit()}, "
            f"and the rest does not hold one utterance of {self.shortest.seconds:.1f} s. "
            "Free or allow more memory, or choose a smaller model."
            + memory.remedy
            + self._last_error
        )

    def _limit_splits(self, items: Sequence[Item]) -> bool:
        if math.isinf(self.budget.limit):
            return False
        wanted = self.cost.first_micro_batch(items, self.ceiling, self.max_seconds)
        return self.cost.of(wanted) > self.budget.limit

    def _attempt(self, share: RankBatch, work: Work, batch: list[Item], recompute: bool) -> bool:
        def load_and_run() -> None:
            usable = share.examples(batch)
            if usable:
                work.run(*usable)

        work.phase = "loading"
        suspect = self.loader.manifest.id(batch[0].row) if share.one_by_one else None
        self._crashes.record_micro_batch(self.cost.of(batch), suspect)
        is_gpu = self._memory.device.type == "cuda"
        with recomputing(recompute):
            error = self.catch_oom(
                load_and_run, with_margin=not is_gpu and self._is_unproven(batch)
            )
        if error is None:
            ran = [item for item in batch if item not in share.set_aside]
            is_record = work.is_full_size and self._is_unproven(ran)
            if is_record and (not is_gpu or self._memory.had_margin(len(ran))):
                self.budget.record_fit(ran)
            return True
        self.retries += 1
        seconds = sum(item.seconds for item in batch)
        how = " with recomputation" if recompute else ""
        self._report(
            "oom",
            f"Out of memory in {work.phase}, on {len(batch)} utterances ({seconds:.1f} s){how}.",
            phase=work.phase,
            micro_batch_size=len(batch),
            seconds=round(seconds, 3),
            recompute=recompute,
            error=error,
        )
        return False

    def _is_unproven(self, items: Sequence[Item]) -> bool:
        """Return whether the first, costliest of `items` exceeds all that have fitted so far.

        An utterance that has once fitted is never set aside, so it must first fit with a margin.
        """
        return bool(items) and not self.budget.has_fitted(items[0])

    def catch_oom(self, action: Callable[[], object], *, with_margin: bool) -> str | None:
        """Run `action`. Return the error's text if it ran out of memory, or else None.

        `with_margin` holds some spare memory meanwhile.
        """
        self._heartbeat()

        def run_with_margin() -> None:
            margin = self._memory.allocate_margin() if with_margin else None
            action()
            del margin

        try:
            run_with_margin()
            return None
        except Ended:
            raise
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if is_onednn_failure(error):
                torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            text = f"{type(error).__name__}: {error}"[:200]
        self._memory.release()
        self._last_error = f" The last error was {text}"
        return text

    def _is_too_large(self, item: Item) -> bool:
        """Return whether `item` itself is to blame, and not a passing shortage of memory.

        That needs the costliest utterance that has fitted before to fit still.
        """
        reference = self.budget.largest_fitted or self.shortest
        if self.budget.has_fitted(item) or not self.fits([reference], recompute=True):
            return False
        self.budget.record_fit([reference])
        return not self.budget.has_fitted(item)

    def _wait(self, waited: float, item: Item) -> float:
        """Sleep for a pause that grows, and return its seconds. End the run if the time is up."""
        patience = self._wait_seconds
        name = self.loader.manifest.id(item.row)
        if waited >= patience:
            if self.budget.largest_fitted is None:
                raise self.explain_shortage()
            raise Stopped(
                f"Rank {current_rank()} has had no memory for {name} ({item.seconds:.1f} s) "
                f"for memory.wait_seconds={patience:g}, and what fitted before no longer does. "
                "Is another process using the memory?"
            )
        if not waited:
            message = f"Memory is short. Waiting up to {patience:g} s to run {name}."
            self._report("memory_wait", message, utterance=name)
        pause = min(max(waited, 0.25), _MAX_PAUSE_SECONDS)
        time.sleep(pause)
        return pause
