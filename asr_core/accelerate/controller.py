"""Deciding when the ranks take the accelerated path, and when they fall back to the plain one."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple, Protocol

from asr_core.accelerate.optimizer import REPLAYABLE, ReplayedStep
from asr_core.accelerate.runner import NoShapeFits, Runner, Work
from asr_core.batching.share import Loader, RankBatch
from asr_core.data.load.plan import Position
from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.layers.packing import Unsupported
from asr_core.optim.optimization import Optimization
from asr_core.run.crashes import CrashLog
from asr_core.run.history import ACCELERATION, PROOF
from asr_core.run.incidents import Report


class Progress(Protocol):
    """How far the run has come. The trainer advances it."""

    step: int

    @property
    def position(self) -> Position:
        """The place in the data plan of the next update."""


class Obstacle(NamedTuple):
    """The reason why the accelerated path is off."""

    reason: str
    is_temporary: bool = False  # a shortage of memory, or kills that may have been pre-emptions


class Accelerator:
    """The switch between the accelerated and the plain path. It is off until `start`.

    All ranks call `start`, `agree` and the `before_` methods together. Running out of memory stays
    local, as on the plain path. If one rank has to fall back, the others follow at the end of the
    update.
    """

    def __init__(
        self,
        runner: Runner,
        loader: Loader,
        optimization: Optimization,
        progress: Progress,
        *,
        is_required: bool,
        group: Group,
        crashes: CrashLog,
        report: Report,
    ) -> None:
        self.obstacle: Obstacle | None = Obstacle("it has not been started")
        self.is_required = is_required
        self._progress = progress
        self._runner = runner
        self._loader = loader
        self._optimizer = optimization.optimizer
        self._group = group
        self._crashes = crashes
        self._report = report
        self._replayed: ReplayedStep | None = None
        self._replayed_generation = 0
        self._crash_watch = ExitStack()

    def start(
        self, watch: AbstractContextManager[None], stack: ExitStack, last_crash: str | None
    ) -> None:
        """Turn the path on, unless earlier starts have crashed on it.

        Args:
            watch: Records the cause of a crash. It stays entered for as long as the path may be
                used.
            stack: Ends `watch` at the end of the run.
            last_crash: How the last start died on this path, if it did.
        """
        if last_crash:
            self._turn_off(Obstacle(f"{last_crash}. The next start tries it again"))
            return
        stack.enter_context(self._crash_watch).enter_context(watch)
        until = self._crashes.limited_until(ACCELERATION)
        if until:
            reason = (
                f"2 starts have been killed in the same place. It is tried again after step {until}"
            )
            self._turn_off(Obstacle(reason, is_temporary=True))
        else:
            self._turn_on()

    def before_update(self) -> None:
        """Try the path again if a temporary ban after crashes ends at this step."""
        if self._crashes.batch_limit_expired and self._may_try:
            self._turn_on()

    def run(self, share: RankBatch, work: Work) -> bool:
        """Run this rank's `share` of an update into `work`, and return whether that was possible.

        After False the plain path must run it. Then `work` is rolled back and the graphs are freed.
        """
        if self.obstacle:
            return False
        obstacle = None
        try:
            if self._runner.run(share, work, self._progress.position):
                return True
        except Unsupported as error:
            obstacle = _to_obstacle(error)
        # This is outside the handler, since the exception's traceback keeps the graphs alive.
        self.release()
        if obstacle:
            self._fall_back(obstacle)
        work.roll_back()
        return False

    def release(self) -> None:
        """Free the graphs' memory for the plain path."""
        self._replayed = None
        self._runner.release()

    def optimizer_step(self, *, all_accelerated: bool) -> Callable[[int], None] | None:
        """Return the replayed optimizer step, or None if the plain one must be used.

        The two round differently, so it is used only with `all_accelerated`: when every rank has
        run its share on this path.
        """
        if not all_accelerated or not isinstance(self._optimizer, REPLAYABLE):
            self._replayed = None
            return None
        if self._replayed is None or self._replayed_generation != self._runner.generation:
            self._replayed = ReplayedStep(self._optimizer, self._group.device)
            self._replayed_generation = self._runner.generation
        return self._replayed

    def agree(self, obstacles: list[Obstacle | None]) -> None:
        """Fall back if any of the ranks' `obstacles` is set. A permanent one takes precedence."""
        found = [each for each in obstacles if each]
        if found:
            obstacle = min(found, key=lambda each: each.is_temporary)
            self._fall_back(obstacle)
            self.obstacle = obstacle

    def before_validation(self, *, training_continues: bool) -> None:
        """Free the graphs' memory for validation.

        If `training_continues`, the graphs that have been in use are proved first. Whatever a
        shortage of memory has cost since the start is tried again then.
        """
        if training_continues and self._may_try:
            self._prove_on_all_ranks()
            if self._group.is_main and not self.obstacle:
                self._report("proved", f"A replay's gradient is {self._runner.check_summary}.")
        self.release()

    @property
    def _may_try(self) -> bool:
        is_held = self._crashes.limited_until(ACCELERATION) is not None
        return not is_held and (not self.obstacle or self.obstacle.is_temporary)

    def _turn_on(self) -> None:
        started = time.monotonic()
        runner = self._runner
        self._prove_on_all_ranks()
        if self._group.is_main and not self.obstacle:
            seconds = round(time.monotonic() - started, 1)
            shape = runner.shapes[0]
            source = "device" if runner.sample_reader else "workers"
            message = (
                f"Accelerated after {seconds:.0f} s, in a shape of {shape.seconds:.0f} s, with "
                f"features from the {source}. A replay's gradient is {runner.check_summary}."
            )
            self._report("accelerated", message, start_seconds=seconds, **shape._asdict())

    def _prove_on_all_ranks(self) -> None:
        def prove() -> Obstacle | None:
            obstacle = None
            self._crashes.enter(PROOF)
            try:
                self._runner.select_shape(self._group.size)
                self._runner.check_equivalence(self._progress.position, self._progress.step + 1)
            except Unsupported as error:
                obstacle = _to_obstacle(error)
            self._crashes.leave()
            self._crashes.mark_passed(PROOF)
            return obstacle

        self.obstacle = None
        self.agree(self._group.run_and_gather(prove))

    def _fall_back(self, obstacle: Obstacle) -> None:
        if self.obstacle:
            return
        if not obstacle.is_temporary:
            self._crash_watch.close()
            if self.is_required:
                raise Refused(
                    f"train.accelerate=true cannot be met: {obstacle.reason}. With "
                    "train.accelerate=auto or false the run takes the plain path."
                )
        self._turn_off(obstacle)

    def _turn_off(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle
        self._loader.prefetch_reader = self._loader.reader
        self.release()
        if self._group.is_main:
            self._report("not_accelerated", f"The accelerated path is off: {obstacle.reason}.")


def _to_obstacle(error: Unsupported) -> Obstacle:
    return Obstacle(str(error), is_temporary=isinstance(error, NoShapeFits))
