"""An update as a transaction: local work that can be redone, one agreement, one reduction."""

import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from asr_core.batching.batcher import Batcher
from asr_core.batching.share import SetAside
from asr_core.checkpoint.tensors import first_non_finite, model_tensors
from asr_core.data.load.plan import Item, Update
from asr_core.distributed.group import Group
from asr_core.errors import Failed, Stopped
from asr_core.losses.tally import Sums, means
from asr_core.records.journal import check_names
from asr_core.run.crashes import CrashLog
from asr_core.run.incidents import Report
from asr_core.system.oom import is_out_of_memory
from asr_core.trainer.accelerator import Accelerator
from asr_core.trainer.backward import Accumulation, Backward, Trace

_MOST_TRACES = 3


class Diverged(Failed):
    """Nothing is saved after this, since it would push good checkpoints out."""

    def __init__(self, step: int, finding: str) -> None:
        super().__init__(
            f"The model has diverged at step {step}: {finding}. Go on from the last checkpoint "
            "with a lower optim.lr, a longer schedule.warmup_steps, or a wider precision."
        )


@dataclass
class Outcome:
    """One rank's local work, as all ranks get to see it."""

    sums: Sums
    gradient_norm: float
    touched: int
    micro_batches: int
    padded_seconds: float
    used: list[Item]
    ids: dict[Item, str]
    set_aside: list[SetAside]
    accelerated: bool

    @property
    def is_finite(self) -> bool:
        return self.sums.is_finite and math.isfinite(self.gradient_norm)


def place_of(update: Update) -> str:
    return f"update {update.position.update + 1} of epoch {update.position.epoch}"


class Transaction:
    def __init__(
        self,
        passes: Backward,
        batcher: Batcher,
        accelerator: Accelerator,
        clip_norm: float | None,
        group: Group,
        crashes: CrashLog,
        tick: Callable[[], None],
        report: Report,
        update: Update,
        step: int,
    ) -> None:
        self._passes, self._optimization, self._batcher = passes, passes.optimization, batcher
        self._group, self._crashes, self._tick, self._report = group, crashes, tick, report
        self._update, self._step, self._clip_norm = update, step, clip_norm or math.inf
        self._share = batcher.loader.share(update.items, place_of(update))
        self._accelerator, self._singly = accelerator, False
        self._optimizer_seconds, self._collective_seconds = 0.0, group.collective_seconds
        passes.clock.take_seconds()  # those of any probes

    def prepare(self) -> list[Outcome]:
        """Compute finite gradients on every rank. Whatever this raises, the model is untouched."""
        scale = self._optimization.scale
        before = scale.state_dict()
        self._optimization.set_rates()
        try:
            outcomes = self._group.gather_from(self._first_attempt)
            if not all(outcome.is_finite for outcome in outcomes):
                outcomes = self._recover(outcomes, before)
        except BaseException:
            scale.load_state_dict(before)
            raise
        finally:
            self._share.loaded = None
        check_names(Sums.of(outcome.sums for outcome in outcomes).as_metrics())
        return outcomes

    def commit(self, outcomes: list[Outcome]) -> dict[str, Any] | None:
        """Reduce, and step the optimizer; return the update's metrics.

        An update that has lost all its utterances is no step, and has none.
        """
        sums = Sums.of(outcome.sums for outcome in outcomes)
        metrics = self._step_on(outcomes, sums) if sums.frames else None
        self._optimization.schedule.epoch += self._update.ends_epoch
        return metrics

    def take_figures(self) -> dict[str, Any]:
        """This rank's retries, and what it has spent on each part of the update but the host's."""
        seconds = {
            "loading": self._share.loading_seconds,
            "device": self._passes.clock.take_seconds(),
            "reduction": self._group.collective_seconds - self._collective_seconds,
            "optimizer": self._optimizer_seconds,
        }
        return {"seconds": seconds, "retries": self._batcher.end_round()}

    def _first_attempt(self) -> Outcome:
        self._tick()
        self._crashes.enter(place_of(self._update))
        self._share.take_head_start()
        return self._attempt()

    def _attempt(self) -> Outcome:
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
            sums, gradient_norm = work.tally.read(), float(norm)
        self._crashes.note()
        return Outcome(
            sums=sums,
            gradient_norm=gradient_norm,
            touched=gradients.touched,
            micro_batches=work.micro_batches,
            padded_seconds=work.padded_seconds,
            used=self._share.items,
            ids=self._share.ids,
            set_aside=list(self._share.set_aside.values()),
            accelerated=accelerated,
        )

    def _recover(self, outcomes: list[Outcome], scale_before: dict[str, Any]) -> list[Outcome]:
        """Redo the update at a lower scale, or without the utterances at fault, until it is finite.

        Every branch depends on gathered values alone, so all ranks take the same.
        """
        group, scale = self._group, self._optimization.scale
        if name := first_non_finite(model_tensors(self._passes.model)):
            raise Diverged(self._step, f"the weights of {name} are not finite")
        count, blamed, traces = sum(len(outcome.used) for outcome in outcomes), 0, 0
        while not all(outcome.is_finite for outcome in outcomes):
            if scale.can_lower and all(outcome.sums.is_finite for outcome in outcomes):
                scale.lower()
            elif (traces := traces + 1) > _MOST_TRACES:
                raise Diverged(self._step, "the gradient is not finite, though no utterance's is")
            elif found := sum(group.gather_from(self._tracer(outcomes[group.rank]))):
                scale.load_state_dict(scale_before)  # the scale was not at fault
                if (blamed := blamed + found) > max(1, count / 2):
                    finding = f"{blamed} of {count} utterances give a non-finite loss or gradient"
                    finding += " at any loss scale" if scale.enabled else ""
                    raise Diverged(self._step, finding)
            else:
                self._singly = True  # as in the trace, where all was finite
            outcomes = group.gather_from(self._attempt)
        if scale.enabled and not scale.can_lower:
            raise Diverged(self._step, f"the fp16 loss scale has collapsed to {scale.value:g}")
        if group.is_main and scale.value < scale_before["value"]:
            message = f"fp16 overflow: redone at a loss scale of {scale.value:g}."
            self._report("overflow", message, loss_scale=scale.value)
        elif group.is_main and not blamed:
            self._report("non_finite_retry", "Not finite at first, but finite when redone.")
        return outcomes

    def _tracer(self, mine: Outcome) -> Callable[[], int]:
        def trace() -> int:
            before = len(self._share.set_aside)
            if not mine.is_finite:
                self._accelerator.release()
                work = Trace(self._passes, self._share, self._step)
                self._batcher.run(self._share, work, singly=True)
            return len(self._share.set_aside) - before

        return trace

    def _step_on(self, outcomes: list[Outcome], sums: Sums) -> dict[str, Any]:
        gradients = self._optimization.gradients
        normaliser = sums.frames * self._optimization.scale.factor
        self._group.sum_(gradients.flat)
        norm = outcomes[0].gradient_norm if len(outcomes) == 1 else float(gradients.norm())
        if not math.isfinite(norm := norm / normaliser):
            raise Diverged(self._step, "the ranks' gradients overflow when they are added")
        factor = (self._clip_norm / norm if norm > self._clip_norm else 1) / normaliser
        touched = reduce(operator.or_, (outcome.touched for outcome in outcomes))
        accelerated = all(outcome.accelerated for outcome in outcomes)
        started, waited = time.perf_counter(), self._group.collective_seconds
        self._passes.seed_alike(self._step)
        replayed = self._accelerator.optimizer_step(all_accelerated=accelerated)
        stepped = self._optimization.step(factor, touched, replayed, self._together)
        waited = self._group.collective_seconds - waited
        self._optimizer_seconds = time.perf_counter() - started - waited
        return means(sums.as_metrics()) | stepped | {"grad_norm": norm}

    def _together(self, work: Callable[[], object]) -> None:
        """For a part of the optimizer's step."""

        def attempt() -> None:
            try:
                work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                message = f"Rank {self._group.rank} ran out of memory in the optimizer's step."
                self._report("oom", message, phase="optimizer")
                raise Stopped(f"{message} The half-made update is discarded, unsaved.") from error

        self._group.together(attempt)
