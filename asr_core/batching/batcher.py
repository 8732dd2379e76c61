"""Recovery from running out of memory. It is all local, so no other rank can hang on it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch

from asr_core.batching.budget import Budget
from asr_core.batching.share import Loader, Share
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item, item_at
from asr_core.distributed.group import current_rank
from asr_core.errors import Ended, Refused, Stopped
from asr_core.layers.recompute import recomputing
from asr_core.run.crashes import CrashLog
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory
from asr_core.system.oom import is_onednn_failure, is_out_of_memory

_LONGEST_PAUSE = 4.0


class Work(Protocol):
    phase: str  # what it was doing last
    is_full_size: bool  # if not, more layers will be trained later, and what fits now may not then

    def run(self, items: list[Item], examples: Examples) -> None: ...

    def roll_back(self) -> bool:
        """Undo a failed `run`. True if that has undone the earlier ones as well."""


class Batcher:
    """Runs a loader's shares in micro-batches that fit.

    After a failure it tries smaller ones; then recomputation; then it sets the utterance aside,
    or waits. `probe` runs made-up utterances of the given sizes. `work` is what the history of
    crashes calls that of this batcher.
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
        tick: Callable[[], None],
        report: Report,
    ) -> None:
        self.loader, self.cost, self.budget = loader, loader.cost, Budget(loader.cost)
        self.smallest = item_at(loader.manifest, int(loader.manifest.milliseconds.argmin()))
        self.retries = 0
        self._probe, self.max_seconds, self._wait_seconds = probe, max_seconds, wait_seconds
        self._memory, self._crashes, self._tick, self._report = memory, crashes, tick, report
        self._work, self._was_limited, self._last_error = work, False, ""

    @property
    def limit(self) -> float:
        return min(self.budget.limit, self.ceiling)

    @property
    def ceiling(self) -> float:
        """The part of the limit that deaths have set."""
        return self._crashes.ceiling(self._work)

    def first_micro_batch(self, items: Sequence[Item]) -> list[Item]:
        return self.cost.first_micro_batch(items, self.limit, self.max_seconds)

    def micro_batches(self, items: list[Item]) -> Iterator[list[Item]]:
        return self.cost.micro_batches(items, self.limit, self.max_seconds)

    def run(self, share: Share, work: Work, *, singly: bool = False) -> None:
        """Put each of the share's utterances through `work`, or set it aside."""
        pending, strikes, waited = share.items, Counter[Item](), 0.0
        while pending:
            batch = pending[:1] if singly or share.one_by_one else self.first_micro_batch(pending)
            recompute = share.one_by_one or self.cost.of(batch) > self.limit
            if self._attempt(share, work, batch, recompute):
                self._was_limited = self._was_limited or self._limit_splits(pending)
                pending = pending[len(batch) :]
                continue
            item = batch[0]
            if len(batch) > 1 or not recompute:
                self.budget.failed(batch)
            elif share.loaded:
                share.loaded = None  # read again, a micro-batch at a time
            elif self._is_too_large(item):
                # Twice, in case a shortage ended between the failure and the probe.
                strikes[item] += 1
                if strikes[item] == 2:
                    share.drop(item, "out_of_memory", f"its {item.seconds:.1f} s do not fit alone")
                    pending = pending[1:]
            else:
                waited += self._wait(waited, item)
            if work.roll_back():
                pending = share.items

    def end_evaluation(self, items: list[Item]) -> None:
        """They come seldom, so the limit grows after each that it has split without a failure."""
        if not self.retries and items and self._limit_splits(items):
            self.budget.double()
        self.retries = 0

    def end_round(self) -> int:
        """Close an update; return its number of retries."""
        if self._was_limited and not self.retries:
            self.budget.limited()
        retries, self.retries, self._was_limited = self.retries, 0, False
        return retries

    def fits(self, items: Sequence[Item], *, recompute: bool) -> bool:
        """Whether made-up utterances of these sizes fit now."""
        self._crashes.note(self.cost.of(items))
        with recomputing(recompute):
            return not self.failure(lambda: self._probe(items), with_margin=self._is_new(items))

    def loads(self, item: Item) -> bool:
        """Whether there is memory to read that utterance now."""
        read = partial(replace(self.loader.reader, retry_seconds=0).read, item, self._tick)
        return not self.failure(read, with_margin=self._is_new([item]))

    def cannot_fit(self) -> Refused:
        memory = self._memory
        return Refused(
            f"The model cannot fit on rank {current_rank()}: with its gradients and "
            f"optimizer state {memory.used_mb():.0f} MB are in use, of {memory.describe_limit()}, "
            f"and the rest does not hold one utterance of {self.smallest.seconds:.1f} s. "
            "Free or allow more memory, or choose a smaller model."
            + memory.remedy
            + self._last_error
        )

    def _limit_splits(self, items: Sequence[Item]) -> bool:
        if math.isinf(self.budget.limit):
            return False
        wanted = self.cost.first_micro_batch(items, self.ceiling, self.max_seconds)
        return self.cost.of(wanted) > self.budget.limit

    def _attempt(self, share: Share, work: Work, batch: list[Item], recompute: bool) -> bool:
        def load_and_run() -> None:
            if usable := share.examples(batch):
                work.run(*usable)

        work.phase = "loading"
        suspect = self.loader.manifest.id(batch[0].row) if share.one_by_one else None
        self._crashes.note(self.cost.of(batch), suspect)
        is_gpu = self._memory.device.type == "cuda"
        with recomputing(recompute):
            error = self.failure(load_and_run, with_margin=not is_gpu and self._is_new(batch))
        if error is None:
            ran = [item for item in batch if item not in share.set_aside]
            is_news = work.is_full_size and self._is_new(ran)
            if is_news and (not is_gpu or self._memory.had_margin(len(ran))):
                self.budget.fitted(ran)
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

    def _is_new(self, items: Sequence[Item]) -> bool:
        """An utterance that has once fitted is never set aside, so a new one needs a margin.

        `items` come costliest first.
        """
        return bool(items) and not self.budget.has_fitted(items[0])

    def failure(self, action: Callable[[], object], *, with_margin: bool) -> str | None:
        """Run `action`; return the error's text if it ran out of memory."""
        self._tick()

        def holding_margin() -> None:
            held = self._memory.margin() if with_margin else None
            action()
            del held

        try:
            holding_margin()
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
        """True only if what has fitted before still does: otherwise memory is short just now."""
        reference = self.budget.largest_fitted or self.smallest
        if self.budget.has_fitted(item) or not self.fits([reference], recompute=True):
            return False
        self.budget.fitted([reference])
        return not self.budget.has_fitted(item)

    def _wait(self, waited: float, item: Item) -> float:
        patience = self._wait_seconds
        name = self.loader.manifest.id(item.row)
        if waited >= patience:
            if self.budget.largest_fitted is None:
                raise self.cannot_fit()
            raise Stopped(
                f"Rank {current_rank()} has had no memory for {name} ({item.seconds:.1f} s) "
                f"for memory.wait_seconds={patience:g}, and what fitted before no longer does. "
                "Is another process using the memory?"
            )
        if not waited:
            message = f"Memory is short. Waiting up to {patience:g} s to run {name}."
            self._report("memory_wait", message, utterance=name)
        pause = min(max(waited, 0.25), _LONGEST_PAUSE)
        time.sleep(pause)
        return pause
