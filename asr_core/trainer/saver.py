"""When the ranks save, and what they check first."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asr_core.checkpoint import format as layout
from asr_core.checkpoint import tensors
from asr_core.checkpoint.store import Store
from asr_core.checkpoint.writer import Writer
from asr_core.errors import Failed
from asr_core.run.rank import Rank
from asr_core.trainer.learner import Learner
from asr_core.trainer.state import RunState
from asr_core.trainer.transaction import Diverged

log = logging.getLogger(__name__)
_FAILURES_IN_A_ROW = 3


def compare_weights(rank: Rank, learner: Learner, when: str) -> None:
    """Ranks never send each other weights, so they check that theirs are the same."""
    if rank.group.size > 1:
        sums = rank.group.gather(tensors.weights_checksum(learner.model))
        if odd := [number for number, checksum in enumerate(sums) if checksum != sums[0]]:
            raise Failed(
                f"The weights of ranks {odd} differ from those of rank 0 {when}. Check that all "
                "ranks run the same code on the same kind of device, and share exp_dir."
            )


class Saver:
    """`save` is a collective; rank 0 writes. `memory_state` gives this rank's learned limits."""

    def __init__(
        self,
        rank: Rank,
        learner: Learner,
        state: RunState,
        writer: Writer,
        attachments: dict[str, bytes],
        memory_state: Callable[[], dict[str, Any]],
    ) -> None:
        self._rank, self._learner, self._state = rank, learner, state
        self._writer, self._attachments, self._memory_state = writer, attachments, memory_state
        self._config = rank.cfg.checkpoint
        self._store = Store(Path(rank.cfg.exp_dir))
        self._saved_at = time.monotonic()
        self._saved: tuple[int, bool] | None = None
        self._failures = 0

    def mark_saved(self) -> None:
        self._saved = self._version

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        minutes = self._config.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def is_among_best(self, wer: float) -> bool:
        """By what is on the disk, so only rank 0 should ask."""
        self.collect(wait=True)
        best = self._store.scores(self._state.meters.since_step)[: self._config.keep_best]
        return len(best) < self._config.keep_best or any(wer < score.wer for score in best)

    def save(self, *, wait: bool, last: bool) -> None:
        """A failure is only an incident, unless it keeps happening or this is the `last` save."""
        group, step = self._rank.group, self._state.progress.step
        if group.from_main(lambda: self.collect(wait=True)) == self._version:
            return
        if not step and self._rank.cfg.train.max_steps != 0:  # which asks for the untrained model
            return
        started = time.perf_counter()
        compare_weights(self._rank, self._learner, f"at step {step}")
        memory = group.gather(self._memory_state())
        how = group.from_main(lambda: self._write(memory, wait, last))
        self._saved_at = time.monotonic()
        if how:
            stall = time.perf_counter() - started
            log.info(f"{how} {self._store.path(step)} (training paused for {stall:.2f} s)")

    def collect(self, *, wait: bool, last: bool = False) -> tuple[int, bool] | None:
        """Take in the result of the save under way; return the version that is on the disk."""
        if self._writer.has_result or (wait and self._writer.is_busy):
            problem = self._writer.finish(self._rank.alive)
            self._failures = self._failures + 1 if problem else 0
            if problem:
                self._saved = None
                if last or self._failures >= _FAILURES_IN_A_ROW:
                    raise Failed(problem)
                self._rank.report("save_failed", problem)
        return self._saved

    @property
    def _version(self) -> tuple[int, bool]:
        """A step is saved a second time only to add its scores."""
        return self._state.progress.step, self._state.dev is not None

    def _write(self, memory: list[dict[str, Any]], wait: bool, last: bool) -> str | None:
        learner, step = self._learner, self._state.progress.step
        contents = layout.Contents(
            model=tensors.model_tensors(learner.model),
            optimizer=tensors.optimizer_tensors(learner.model, learner.optimizer),
            state=self._state.state_dict()
            | {
                "schedule": learner.schedule.state_dict(),
                "loss_scale": learner.scale.state_dict(),
                "memory": memory,
            },
            attachments=self._attachments,
        )
        if name := tensors.first_non_finite(contents.model | contents.optimizer):
            raise Diverged(step, f"{name} is not finite, so it has not been saved")
        self.mark_saved()
        if self._writer.start(step, contents, may_copy=self._rank.memory.host_is_free and not wait):
            return "Saving"
        return "Saved" if self.collect(wait=True, last=last) else None
