"""An update as a transaction: local work that can be redone, one agreement, one reduction."""

import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from asr_core.batching.batcher import Ladder
from asr_core.batching.share import SetAside, Share
from asr_core.checkpoint.tensors import first_non_finite, model_tensors
from asr_core.data.plan import Item, Update
from asr_core.data.reader import Reader
from asr_core.data.workers import Workers
from asr_core.errors import Failed, Stopped
from asr_core.oom import is_out_of_memory
from asr_core.run.rank import Rank
from asr_core.trainer.backward import Backward, Trace
from asr_core.trainer.learner import Learner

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

    losses: dict[str, float]
    gradient_norm: float
    touched: int
    frames: int
    micro_batches: int
    padded_seconds: float
    used: list[Item]
    set_aside: list[SetAside]

    @property
    def loss_is_finite(self) -> bool:
        return math.isfinite(self.losses.get("loss", 0.0))

    @property
    def is_finite(self) -> bool:
        return self.loss_is_finite and math.isfinite(self.gradient_norm)


def place_of(update: Update) -> str:
    return f"update {update.position.update + 1} of epoch {update.position.epoch}"


class Transaction:
    def __init__(
        self,
        rank: Rank,
        learner: Learner,
        ladder: Ladder,
        reader: Reader,
        update: Update,
        step: int,
    ) -> None:
        self._rank, self._learner, self._ladder, self._step = rank, learner, ladder, step
        self._place = place_of(update)
        self._share = Share(rank, reader, update.items, self._place)
        self._singly = False
        self._optimizer_seconds, self._collective_seconds = 0.0, rank.group.collective_seconds
        learner.clock.take_seconds()  # those of any probes

    def prepare(self, workers: Workers) -> list[Outcome]:
        """Compute finite gradients on every rank. Whatever this raises, the model is untouched."""
        group, scale = self._rank.group, self._learner.scale
        before = scale.state_dict()
        try:
            outcomes = group.gather_from(lambda: self._first_attempt(workers))
            if not all(outcome.is_finite for outcome in outcomes):
                outcomes = self._recover(outcomes, before)
        except BaseException:
            scale.load_state_dict(before)
            raise
        finally:
            self._share.loaded = None
        return outcomes

    def commit(self, outcomes: list[Outcome]) -> dict[str, Any]:
        """Reduce, and step the optimizer; return the update's metrics."""
        learner, frames = self._learner, sum(outcome.frames for outcome in outcomes)
        self._rank.group.sum_(learner.gradients.flat)
        normaliser = frames * learner.scale.factor
        alone = len(outcomes) == 1
        norm = (
            outcomes[0].gradient_norm if alone else float(learner.gradients.norm())
        ) / normaliser
        if not math.isfinite(norm):
            raise Diverged(self._step, "the ranks' gradients overflow when they are added")
        clip_norm = self._rank.cfg.train.clip_norm or math.inf
        factor = (clip_norm / norm if norm > clip_norm else 1) / normaliser
        learner.gradients.keep_only(reduce(operator.or_, (each.touched for each in outcomes)))
        rate = learner.schedule.next_rate
        self._rank.group.together(lambda: self._step_optimizer(factor, rate))
        names = dict.fromkeys(name for outcome in outcomes for name in outcome.losses)
        metrics = {n: sum(each.losses.get(n, 0.0) for each in outcomes) / frames for n in names}
        metrics |= {"lr": rate, "grad_norm": norm}
        if learner.scale.enabled:
            metrics["loss_scale"] = learner.scale.value
        learner.schedule.steps += 1
        learner.scale.committed()
        return metrics

    def take_seconds(self) -> dict[str, float]:
        """What this rank has spent on each part of the update but the host's."""
        return {
            "loading": self._share.loading_seconds,
            "device": self._learner.clock.take_seconds(),
            "reduction": self._rank.group.collective_seconds - self._collective_seconds,
            "optimizer": self._optimizer_seconds,
        }

    def _first_attempt(self, workers: Workers) -> Outcome:
        self._rank.tick()
        self._rank.guard.enter(self._place, self._rank.tick)
        self._share.take_from(workers)
        return self._attempt()

    def _attempt(self) -> Outcome:
        work = Backward(self._rank, self._learner, self._step, self._share)
        self._ladder.run(self._share, work, singly=self._singly)
        tally, gradients = work.tally, self._learner.gradients
        with self._learner.clock.running():
            norm, *losses = torch.stack([gradients.norm(), *tally.losses.values()]).tolist()
        self._rank.guard.note()
        return Outcome(
            losses=dict(zip(tally.losses, losses, strict=True)),
            gradient_norm=norm,
            touched=gradients.touched,
            frames=tally.frames,
            micro_batches=tally.micro_batches,
            padded_seconds=tally.padded_seconds,
            used=self._share.items,
            set_aside=list(self._share.set_aside.values()),
        )

    def _recover(self, outcomes: list[Outcome], scale_before: dict[str, Any]) -> list[Outcome]:
        """Redo the update at a lower scale, or without the utterances at fault, until it is finite.

        Every branch depends on gathered values alone, so all ranks take the same.
        """
        group, scale = self._rank.group, self._learner.scale
        if name := first_non_finite(model_tensors(self._learner.model)):
            raise Diverged(self._step, f"the weights of {name} are not finite")
        count, blamed, traces = sum(len(outcome.used) for outcome in outcomes), 0, 0
        while not all(outcome.is_finite for outcome in outcomes):
            if scale.can_lower and all(outcome.loss_is_finite for outcome in outcomes):
                scale.lower()
            elif (traces := traces + 1) > _MOST_TRACES:
                raise Diverged(self._step, "the gradient is not finite, though no utterance's is")
            elif found := sum(group.gather_from(self._tracer(outcomes[group.rank]))):
                scale.load_state_dict(scale_before)  # the scale was not at fault
                if (blamed := blamed + found) > max(1, count / 2):
                    finding = f"{blamed} of {count} utterances give a non-finite loss or gradient"
                    raise Diverged(self._step, finding + " at any loss scale" * scale.enabled)
            else:
                self._singly = True  # as in the trace, where all was finite
            outcomes = group.gather_from(self._attempt)
        if scale.enabled and not scale.can_lower:
            raise Diverged(self._step, f"the fp16 loss scale has collapsed to {scale.value:g}")
        if group.is_main and scale.value < scale_before["value"]:
            message = f"fp16 overflow: redone at a loss scale of {scale.value:g}."
            self._rank.report("overflow", message, loss_scale=scale.value)
        elif group.is_main and not blamed:
            self._rank.report("non_finite_retry", "Not finite at first, but finite when redone.")
        return outcomes

    def _tracer(self, mine: Outcome) -> Callable[[], int]:
        def trace() -> int:
            before = len(self._share.set_aside)
            if not mine.is_finite:
                work = Trace(self._rank, self._learner, self._step, self._share)
                self._ladder.run(self._share, work, singly=True)
            return len(self._share.set_aside) - before

        return trace

    def _step_optimizer(self, gradient_factor: float, rate: float) -> None:
        optimizer, started = self._learner.optimizer, time.perf_counter()
        self._learner.gradients.flat.mul_(gradient_factor)
        for group in optimizer.param_groups:
            group["lr"] = rate
        try:
            optimizer.step()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            message = f"Rank {self._rank.group.rank} ran out of memory in the optimizer's step."
            self._rank.report("oom", message, phase="optimizer")
            raise Stopped(f"{message} The half-made update is discarded, unsaved.") from error
        self._optimizer_seconds = time.perf_counter() - started
