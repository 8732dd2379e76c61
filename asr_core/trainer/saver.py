"""Saving checkpoints on all ranks together, and the checks that come before a save."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from asr_core.batching.limits import Limits
from asr_core.checkpoint import tensors
from asr_core.checkpoint.format import Contents
from asr_core.checkpoint.writer import SaveFailed, Writer
from asr_core.distributed.group import Group
from asr_core.errors import Failed
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory
from asr_core.trainer.state import RunState, is_multiple
from asr_core.trainer.train_state import TrainState
from asr_core.trainer.transaction import Diverged

log = logging.getLogger(__name__)
_MAX_FAILURES_IN_A_ROW = 3


def require_ranks_agree(group: Group, train_state: TrainState, when: str) -> None:
    """End the run unless all ranks of `group` have the same `train_state`.

    Each rank loads its weights itself, so they could differ. `when` names the moment in the
    message.
    """
    if group.size > 1:
        sums = group.gather(train_state.checksum())
        differing = [rank for rank, checksum in enumerate(sums) if checksum != sums[0]]
        if differing:
            what = "weights or the recipe's state" if train_state.extra.objects else "weights"
            raise Failed(
                f"The {what} of ranks {differing} differ from those of rank 0 {when}. Check that "
                "all ranks run the same code on the same kind of device, and share exp_dir."
            )


class _Version(NamedTuple):
    """What a checkpoint holds. A step is saved a second time only to add its scores."""

    step: int
    is_validated: bool


class _Shard(NamedTuple):
    description: dict[str, Any] | None
    failure: str | None


def _require_finite(step: int, saved: dict[str, Tensor]) -> None:
    name = tensors.first_non_finite(saved)
    if name:
        raise Diverged(step, f"{name} is not finite, so it has not been saved")


class Saver:
    """The saving of checkpoints. All ranks take part in `save`, and rank 0 writes the files."""

    def __init__(
        self,
        writer: Writer,
        state: RunState,
        train_state: TrainState,
        limits: Limits,
        attachments: dict[str, bytes],
        group: Group,
        memory: Memory,
        keep_alive: Callable[[], None],
        report: Report,
    ) -> None:
        self._writer = writer
        self._state = state
        self._train_state = train_state
        self._limits = limits
        self._attachments = attachments
        self._group = group
        self._may_copy = memory.host_is_uncapped
        self._keep_alive = keep_alive
        self._report = report
        self._config = writer.config
        self._saved_at = time.monotonic()
        self._saved_version: _Version | None = None
        self._failures = 0
        self._limits_by_rank: list[dict[str, Any]] = []

    def own_limits(self) -> dict[str, Any]:
        """Return the micro-batch limits of this rank."""
        return self._limits.state_dict()

    def note_limits(self, by_rank: list[dict[str, Any]]) -> None:
        """Remember all ranks' results of `own_limits`, since `save_alone` cannot ask for them."""
        if len(by_rank) == self._group.size:
            self._limits_by_rank = by_rank

    def mark_saved(self) -> None:
        """Note that the current state is on the disk already."""
        self._saved_version = self._current_version

    @property
    def lacks_scores(self) -> bool:
        """True if this step was saved before it was validated. Only rank 0 knows this."""
        step, is_validated = self._current_version
        return is_validated and self._saved_version == _Version(step, is_validated=False)

    def is_due_at(self, step: int) -> bool:
        """Return whether checkpoint.every_steps asks for a checkpoint at `step`."""
        return is_multiple(step, self._config.every_steps)

    @property
    def is_overdue(self) -> bool:
        """True if checkpoint.every_minutes have passed since the last save, on this rank."""
        minutes = self._config.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def is_among_best(self, value: float) -> bool:
        """Return whether the score `value` would be among the best checkpoints that are kept.

        This reads the disk, so only rank 0 should ask.
        """
        self.collect(wait=True)
        ranking = self._state.ranking
        count = self._config.keep_best
        best = self._writer.store.ranked(self._state.meters.since_step, ranking)[:count]
        return len(best) < count or any(ranking.sort_key(value) < each.sort_key for each in best)

    def save(self, *, wait: bool, last: bool) -> None:
        """Save the current step, unless it is saved already. With `wait`, not in the background.

        A failure is only an incident, unless it keeps happening or this is the `last` save.
        """
        group = self._group
        step = self._state.progress.step
        if group.run_on_main(lambda: self.collect(wait=True)) == self._current_version:
            return
        started = time.perf_counter()
        require_ranks_agree(group, self._train_state, f"at step {step}")
        memory = group.gather(self.own_limits())
        shards = self._write_shards(step) if self.is_sharded else []
        verb = group.run_on_main(lambda: self._write(memory, shards, wait, last))
        self._saved_at = time.monotonic()
        if verb:
            stall = time.perf_counter() - started
            log.info(f"{verb} {self._writer.store.path(step)} (training paused for {stall:.2f} s)")

    @property
    def is_sharded(self) -> bool:
        """True if no rank holds all of the optimizer's state."""
        return self._train_state.optimization.shard.group is not None

    def save_alone(self, is_superseded: Callable[[], bool], announce: Callable[[], None]) -> None:
        """Save the current step after the loss of a rank, unless another survivor has.

        The survivors need no agreement. They take the store's lock in turn, so if one dies while it
        writes, the next one saves.

        Args:
            is_superseded: Tells whether a later start owns the run by now.
            announce: Called just before this rank writes, if it does.
        """
        step = self._state.progress.step
        store = self._writer.store
        with suppress(SaveFailed):
            self._writer.finish(self._keep_alive)
        self._train_state.extra.check()
        # This reads the device while the watchdog is timing it, since a GPU may hang.
        contents = self._contents(self._limits_by_rank or [self.own_limits()] * self._group.size)
        with self._group.untimed(), store.lock().acquire(self._group.config.timeout_seconds):
            if is_superseded():
                return
            store.clean_up()
            if self._newest_version() < self._current_version:
                announce()
                self._writer.write_now(step, contents)

    def _newest_version(self) -> _Version:
        newest = self._writer.store.newest_with_intact_settings()
        if newest is None:
            return _Version(0, is_validated=True)  # Step 0 is never worth saving.
        return _Version(newest.step, newest.state["dev"] is not None)

    def collect(self, *, wait: bool, last: bool = False) -> _Version | None:
        """Handle the result of the save under way, and return the version that is on the disk.

        With `wait` an unfinished save is waited for. The failure of the `last` save is raised.
        """
        if self._writer.has_result or (wait and self._writer.is_busy):
            try:
                self._writer.finish(self._keep_alive)
                self._failures = 0
            except SaveFailed as failure:
                self._handle_failure(failure, last=last)
        return self._saved_version

    @property
    def _current_version(self) -> _Version:
        return _Version(self._state.progress.step, self._state.dev is not None)

    def _handle_failure(self, failure: SaveFailed, *, last: bool) -> None:
        self._failures = self._failures + 1
        self._saved_version = None
        if last or self._failures >= _MAX_FAILURES_IN_A_ROW:
            raise failure
        self._report("save_failed", str(failure))

    def _write_shards(self, step: int) -> list[_Shard]:
        """Have each rank write its own optimizer shard, so that none holds all of the state."""

        def write() -> _Shard:
            description, moments = self._train_state.optimizer_state()
            if not description:  # A custom optimizer may have infinities on purpose.
                _require_finite(step, moments)
            try:
                self._writer.write_shard(step, self._group.rank, moments, self._keep_alive)
            except SaveFailed as failure:
                return _Shard(description, str(failure))
            return _Shard(description, None)

        return self._group.run_and_gather(write)

    def _write(
        self, memory: list[dict[str, Any]], shards: list[_Shard], wait: bool, last: bool
    ) -> str | None:
        """Start the save on rank 0. Return the verb for the log, or None if it has failed."""
        step = self._state.progress.step
        failures = [shard.failure for shard in shards if shard.failure]
        if failures:
            self._writer.delete_shards(step)
            self._handle_failure(SaveFailed(failures[0]), last=last)
            return None
        contents = self._contents(memory, shards)
        self.mark_saved()
        if self._writer.start(step, contents, may_copy=self._may_copy and not wait):
            return "Saving"
        return "Saved" if self.collect(wait=True, last=last) else None

    def _contents(self, memory: list[dict[str, Any]], shards: Sequence[_Shard] = ()) -> Contents:
        """Return what is to be saved, with the ranks' `memory` limits, once it is found finite."""
        step = self._state.progress.step
        state = self._state.state_dict() | {"memory": memory}
        descriptions = [shard.description for shard in shards]
        contents = self._train_state.contents(state, self._attachments, descriptions)
        paths = [self._writer.store.shard_path(step, rank) for rank in range(len(shards))]
        contents = replace(contents, optimizer_parts=paths)
        _require_finite(step, contents.model)
        if "optimizer" not in contents.state:  # A custom optimizer may have infinities on purpose.
            _require_finite(step, contents.optimizer)
        return contents
