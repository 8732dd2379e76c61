"""An update as a transaction: local work that can be redone, one agreement, one reduction."""

import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from asr_core.accelerate.controller import Accelerator
from asr_core.batching.batcher import Batcher
from asr_core.batching.share import SetAside
from asr_core.checkpoint.tensors import first_non_finite, model_tensors
from asr_core.data.load.plan import Item, Update
from asr_core.distributed.group import Group
from asr_core.errors import Failed, Stopped
from asr_core.losses.tally import Sums, compute_means
from asr_core.records.journal import check_names
from asr_core.run.crashes import CrashLog
from asr_core.run.incidents import Report
from asr_core.system.oom import is_out_of_memory
from asr_core.trainer.backward import Accumulation, Backward, NonFiniteSearch

_MAX_SEARCHES = 3


class Diverged(Failed):
    """The end of a run that is no longer finite. A save would push good checkpoints out."""

    def __init__(self, step: int, finding: str) -> None:
        super().__init__(
            f"The model has diverged at step {step}: {finding}. Go on from the last checkpoint "
            "with a lower optim.lr, a longer warm-up, or a wider precision."
        )


@dataclass
class LocalResult:
    """The result of one rank's forward and backward passes, which all ranks get to see."""

    sums: Sums
    gradient_norm: float
    touched: int  # a bit for each parameter that has had a gradient
    micro_batches: int
    padded_seconds: float
    used: list[Item]
    ids: dict[Item, str]
    set_aside: list[SetAside]
    accelerated: bool

    @property
    def is_finite(self) -> bool:
        """True if both the loss and the gradient are finite."""
        return self.sums.is_finite and math.isfinite(self.gradient_norm)


def describe_update(update: Update) -> str:
    """Return the name by which messages and the crash log know `update`."""
    return f"update {update.position.update + 1} of epoch {update.position.epoch}"


class Transaction:
    """A single update, for which all ranks call `prepare` and then `commit`."""

    def __init__(
        self,
        passes: Backward,
        batcher: Batcher,
        accelerator: Accelerator,
        clip_norm: float | None,
        group: Group,
        crashes: CrashLog,
        on_progress: Callable[[], None],
        report: Report,
        update: Update,
        step: int,
    ) -> None:
        self._passes = passes
        self._optimization = passes.optimization
        self._batcher = batcher
        self._group = group
        self._crashes = crashes
        self._on_progress = on_progress
        self._report = report
        self._update = update
        self._step = step
        self._clip_norm = clip_norm or math.inf
        self._share = batcher.loader.share(update.items, describe_update(update))
        self._accelerator = accelerator
        self._singly = False
        self._optimizer_seconds = 0.0
        self._collective_seconds = group.collective_seconds
        passes.clock.take_seconds()  # This discards the time of any probes.

    def prepare(self) -> list[LocalResult]:
        """Compute finite gradients on every rank, and return each rank's result.

        Whatever this raises, the model is untouched.
        """
        scale = self._optimization.scale
        before = scale.state_dict()
        self._optimization.set_rates()
        try:
            results = self._group.run_and_gather(self._first_attempt)
            if not all(result.is_finite for result in results):
                results = self._recover(results, before)
        except BaseException:
            scale.load_state_dict(before)
            raise
        finally:
            self._share.loaded = None
        check_names(Sums.combine(result.sums for result in results).as_metrics())
        return results

    def commit(self, results: list[LocalResult]) -> dict[str, Any] | None:
        """Sum the gradients behind `results`, step the optimizer, and return the metrics.

        An update that has lost all its utterances makes no step, and gives None. If a rank is
        lost, the step is either made whole or not begun, unless the optimizer is sharded.
        """
        sums = Sums.combine(result.sums for result in results)
        metrics = self._reduce_and_step(results, sums) if sums.frames else None
        if self._update.ends_epoch:
            self._optimization.schedule.epoch += 1
        return metrics

    def take_stats(self) -> dict[str, Any]:
        """Return this rank's OOM retries, and its seconds in each part of the update.

        The host's time is not among them, since it is the remainder.
        """
        seconds = {
            "loading": self._share.loading_seconds,
            "device": self._passes.clock.take_seconds(),
            "reduction": self._group.collective_seconds - self._collective_seconds,
            "optimizer": self._optimizer_seconds,
        }
        return {"seconds": seconds, "retries": self._batcher.end_update()}

    def _first_attempt(self) -> LocalResult:
        self._on_progress()
        self._crashes.enter(describe_update(self._update))
        self._share.take_prefetched()
        return self._attempt()

    def _attempt(self) -> LocalResult:
        work = Accumulation(self._passes, self._share, self._step)
        gradients = self._optimization.gradients
        if self._singly or self._share.one_by_one:
            self._accelerator.release()
            accelerated = False
        else:
            accelerated = self._accelerator.run(self._share, work)
        if not accelerated:
            self._batcher.run(self._share, work, singly=self._singly)
        with self._passes.clock.running():
            norm = gradients.norm()
            sums = work.tally.read()
            gradient_norm = float(norm)
        self._crashes.record_micro_batch()
        return LocalResult(
            sums=sums,
            gradient_norm=gradient_norm,
            touched=gradients.touched,
            micro_batches=work.micro_batches,
            padded_seconds=work.padded_seconds,
            used=self._share.utterances,
            ids=self._share.ids,
            set_aside=list(self._share.set_aside.values()),
            accelerated=accelerated,
        )

    def _recover(
        self, results: list[LocalResult], scale_before: dict[str, Any]
    ) -> list[LocalResult]:
        """Redo the update at a lower scale, or without the utterances at fault, until it is finite.

        Every branch depends on gathered values alone, so all ranks take the same.
        """
        group = self._group
        scale = self._optimization.scale
        name = first_non_finite(model_tensors(self._passes.model))
        if name:
            raise Diverged(self._step, f"the weights of {name} are not finite")
        count = sum(len(result.used) for result in results)
        blamed = 0
        searches = 0
        while not all(result.is_finite for result in results):
            if scale.can_lower and all(result.sums.is_finite for result in results):
                scale.lower()
            elif searches == _MAX_SEARCHES:
                raise Diverged(self._step, "the gradient is not finite, though no utterance's is")
            else:
                searches += 1
                found = sum(group.run_and_gather(partial(self._search, results[group.rank])))
                blamed += found
                if found:
                    scale.load_state_dict(scale_before)  # The scale was not at fault.
                else:
                    self._singly = True  # One by one, as in the search, all were finite.
                if blamed > max(1, count / 2):
                    finding = f"{blamed} of {count} utterances give a non-finite loss or gradient"
                    if scale.enabled:
                        finding += " at any loss scale"
                    raise Diverged(self._step, finding)
            results = group.run_and_gather(self._attempt)
        if scale.enabled and not scale.can_lower:
            raise Diverged(self._step, f"the fp16 loss scale has collapsed to {scale.value:g}")
        if group.is_main and scale.value < scale_before["value"]:
            message = f"fp16 overflow: redone at a loss scale of {scale.value:g}."
            self._report("overflow", message, loss_scale=scale.value)
        elif group.is_main and not blamed:
            self._report("non_finite_retry", "Not finite at first, but finite when redone.")
        return results

    def _search(self, result: LocalResult) -> int:
        """Set aside the utterances that make this rank's result non-finite, and count them."""
        before = len(self._share.set_aside)
        if not result.is_finite:
            self._accelerator.release()
            work = NonFiniteSearch(self._passes, self._share, self._step)
            self._batcher.run(self._share, work, singly=True)
        return len(self._share.set_aside) - before

    def _reduce_and_step(self, results: list[LocalResult], sums: Sums) -> dict[str, Any]:
        gradients = self._optimization.gradients
        normaliser = sums.frames * self._optimization.scale.factor
        self._group.sum_(gradients.flat)
        norm = results[0].gradient_norm if len(results) == 1 else float(gradients.norm())
        norm /= normaliser
        if not math.isfinite(norm):
            raise Diverged(self._step, "the ranks' gradients overflow when they are added")
        factor = (self._clip_norm / norm if norm > self._clip_norm else 1) / normaliser
        touched = reduce(operator.or_, (result.touched for result in results))
        accelerated = all(result.accelerated for result in results)
        started = time.perf_counter()
        waited = self._group.collective_seconds
        self._passes.prepare_for_optimizer(self._step)
        replayed = self._accelerator.optimizer_step(all_accelerated=accelerated)
        stepped = self._optimization.step(factor, touched, replayed, self._run_optimizer_phase)
        waited = self._group.collective_seconds - waited
        self._optimizer_seconds = time.perf_counter() - started - waited
        return compute_means(sums.as_metrics()) | stepped | {"grad_norm": norm}

    def _run_optimizer_phase(self, work: Callable[[], object]) -> None:
        """Run a part of the optimizer's step on all ranks. Running out of memory stops the run."""

        def attempt() -> None:
            try:
                work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                message = f"Rank {self._group.rank} ran out of memory in the optimizer's step."
                self._report("oom", message, phase="optimizer")
                raise Stopped(f"{message} The half-made update is discarded, unsaved.") from error

        # After the reduction, an optimizer that is not sharded needs no other rank to finish.
        self._group.run_and_gather(attempt, or_alone=self._optimization.shard.group is None)
