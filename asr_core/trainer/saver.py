"""When the ranks save, and what they check first."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from asr_core.batching.limits import Limits
from asr_core.checkpoint import tensors
from asr_core.checkpoint.writer import SaveFailed, Writer
from asr_core.distributed.group import Group
from asr_core.errors import Failed
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory
from asr_core.trainer.state import RunState, falls_on
from asr_core.trainer.train_state import TrainState
from asr_core.trainer.transaction import Diverged

log = logging.getLogger(__name__)
_FAILURES_IN_A_ROW = 3


def compare_ranks(group: Group, trained: TrainState, when: str) -> None:
    """Each rank loads its weights itself, so they check that theirs are the same."""
    if group.size > 1:
        sums = group.gather(trained.checksum())
        if odd := [number for number, checksum in enumerate(sums) if checksum != sums[0]]:
            what = "weights or the recipe's state" if trained.extra.objects else "weights"
            raise Failed(
                f"The {what} of ranks {odd} differ from those of rank 0 {when}. Check that all "
                "ranks run the same code on the same kind of device, and share exp_dir."
            )


class _Part(NamedTuple):
    described: dict[str, Any] | None
    failure: str | None


def _require_finite(step: int, saved: dict[str, Tensor]) -> None:
    if name := tensors.first_non_finite(saved):
        raise Diverged(step, f"{name} is not finite, so it has not been saved")


class Saver:
    """`save` is a collective; rank 0 writes the checkpoint."""

    def __init__(
        self,
        writer: Writer,
        state: RunState,
        trained: TrainState,
        limits: Limits,
        attachments: dict[str, bytes],
        group: Group,
        memory: Memory,
        alive: Callable[[], None],
        report: Report,
    ) -> None:
        self._writer, self._state, self._trained, self._limits = writer, state, trained, limits
        self._attachments, self._group, self._may_copy = attachments, group, memory.host_is_free
        self._alive, self._report, self._config = alive, report, writer.config
        self._saved_at = time.monotonic()
        self._saved: tuple[int, bool] | None = None
        self._failures = 0

    def mark_saved(self) -> None:
        self._saved = self._version

    @property
    def lacks_scores(self) -> bool:
        """Whether this step has been saved before its validation. Only rank 0 knows."""
        return self._saved == (self._state.progress.step, False) != self._version

    def falls_on(self, step: int) -> bool:
        return falls_on(step, self._config.every_steps)

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        minutes = self._config.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def is_among_best(self, value: float) -> bool:
        """By what is on the disk, so only rank 0 should ask."""
        self.collect(wait=True)
        ranking, most = self._state.ranking, self._config.keep_best
        best = self._writer.store.scores(self._state.meters.since_step, ranking)[:most]
        return len(best) < most or any(ranking.badness(value) < each.badness for each in best)

    def save(self, *, wait: bool, last: bool) -> None:
        """A failure is only an incident, unless it keeps happening or this is the `last` save."""
        group, step = self._group, self._state.progress.step
        if group.from_main(lambda: self.collect(wait=True)) == self._version:
            return
        started = time.perf_counter()
        compare_ranks(group, self._trained, f"at step {step}")
        memory = group.gather(self._limits.state_dict())
        parts = self._write_parts(step) if self._trained.optimization.shard.group else []
        how = group.from_main(lambda: self._write(memory, parts, wait, last))
        self._saved_at = time.monotonic()
        if how:
            stall = time.perf_counter() - started
            log.info(f"{how} {self._writer.store.path(step)} (training paused for {stall:.2f} s)")

    def collect(self, *, wait: bool, last: bool = False) -> tuple[int, bool] | None:
        """Take in the result of the save under way; return the version that is on the disk."""
        if self._writer.has_result or (wait and self._writer.is_busy):
            try:
                self._writer.finish(self._alive)
                self._failures = 0
            except SaveFailed as failure:
                self._fail(failure, last=last)
        return self._saved

    @property
    def _version(self) -> tuple[int, bool]:
        """A step is saved a second time only to add its scores."""
        return self._state.progress.step, self._state.dev is not None

    def _fail(self, failure: SaveFailed, *, last: bool) -> None:
        self._failures, self._saved = self._failures + 1, None
        if last or self._failures >= _FAILURES_IN_A_ROW:
            raise failure
        self._report("save_failed", str(failure))

    def _write_parts(self, step: int) -> list[_Part]:
        """Each rank writes its own shard of the optimizer's state, so that none holds it all."""

        def write() -> _Part:
            described, moments = self._trained.optimizer_state()
            _require_finite(step, {} if described else moments)
            try:
                self._writer.write_part(step, self._group.rank, moments, self._alive)
            except SaveFailed as failure:
                return _Part(described, str(failure))
            return _Part(described, None)

        return self._group.gather_from(write)

    def _write(
        self, memory: list[dict[str, Any]], parts: list[_Part], wait: bool, last: bool
    ) -> str | None:
        step = self._state.progress.step
        if failure := next((part.failure for part in parts if part.failure), None):
            self._writer.drop_parts(step)
            self._fail(SaveFailed(failure), last=last)
            return None
        state = self._state.state_dict() | {"memory": memory}
        contents = self._trained.contents(state, self._attachments, [x.described for x in parts])
        paths = [self._writer.store.part(step, rank) for rank in range(len(parts))]
        contents = replace(contents, optimizer_parts=paths)
        # In the state of a recipe's own optimizer an infinity may have a meaning.
        _require_finite(
            step, contents.model | ({} if "optimizer" in contents.state else contents.optimizer)
        )
        self.mark_saved()
        if self._writer.start(step, contents, may_copy=self._may_copy and not wait):
            return "Saving"
        return "Saved" if self.collect(wait=True, last=last) else None
