"""When the ranks take the accelerated path, and when they leave it."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

from asr_core.accelerate.optimizer import ReplayedStep
from asr_core.accelerate.runner import NoShapeFits, Runner
from asr_core.batching.share import Loader, Share
from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.layers.packing import Unsupported
from asr_core.optim.custom import CustomOptimizer
from asr_core.optim.optimization import Optimization
from asr_core.run.crashes import CrashLog
from asr_core.run.history import ACCELERATION, PROOF
from asr_core.run.incidents import Report
from asr_core.trainer.backward import Accumulation
from asr_core.trainer.state import Progress


class Obstacle(NamedTuple):
    reason: str
    may_pass: bool = False  # a shortage of memory, or kills that may have been pre-emptions


class Accelerator:
    """It is off until `start`. That, `agree` and the `before_` methods are for all ranks together.

    Running out of memory stays local, as on the plain path. A rank that has to leave the path
    takes the others with it at the end of the update.
    """

    def __init__(
        self,
        runner: Runner,
        loader: Loader,
        optimization: Optimization,
        progress: Progress,
        *,
        is_required: bool,
        tf32: bool,
        group: Group,
        crashes: CrashLog,
        report: Report,
    ) -> None:
        self.obstacle: Obstacle | None = Obstacle("it has not been started")
        self.is_required, self._tf32, self._progress = is_required, tf32, progress
        self._runner, self._loader, self._optimizer = runner, loader, optimization.optimizer
        self._group, self._crashes, self._report = group, crashes, report
        self._step: tuple[int, ReplayedStep] | None = None
        self._watch = ExitStack()

    def start(
        self, watch: AbstractContextManager[None], stack: ExitStack, death: str | None
    ) -> None:
        """`watch` is kept for as long as the path is on. `death` is that of the last start."""
        if death:
            self._turn_off(Obstacle(f"{death}. The next start tries it again"))
            return
        stack.enter_context(self._watch).enter_context(watch)
        if until := self._crashes.held_until(ACCELERATION):
            reason = (
                f"2 starts have been killed in the same place. It is tried again after step {until}"
            )
            self._turn_off(Obstacle(reason, may_pass=True))
        else:
            self._turn_on()

    def before_update(self) -> None:
        if self._crashes.has_a_hold_ended and self._may_try:
            self._turn_on()

    def run(self, share: Share, work: Accumulation) -> bool:
        """False if the plain path must do it. Then `work` is rolled back, and the graphs gone."""
        if self.obstacle:
            return False
        obstacle = None
        try:
            if self._runner.run(share, work, self._progress.position):
                return True
        except Unsupported as error:
            obstacle = _obstacle(error)
        self.release()  # outside the handler, whose traceback holds on to the graphs
        if obstacle:
            self._leave(obstacle)
        work.roll_back()
        return False

    def release(self) -> None:
        """Give the graphs' memory to the plain path."""
        self._step = None
        self._runner.release()

    def optimizer_step(self, *, all_accelerated: bool) -> Callable[[int], None] | None:
        """It rounds in its own way, so either all ranks take it or none does."""
        if not all_accelerated or isinstance(self._optimizer, CustomOptimizer):
            self._step = None
            return None
        if not self._step or self._step[0] != self._runner.generation:
            replayed = ReplayedStep(self._optimizer, self._group.device, tf32=self._tf32)
            self._step = self._runner.generation, replayed
        return self._step[1]

    def agree(self, obstacles: list[Obstacle | None]) -> None:
        """Given each rank's `obstacle`. A lasting one counts before one that may pass."""
        if found := sorted(filter(None, obstacles), key=lambda each: each.may_pass):
            self._leave(found[0])
            self.obstacle = found[0]

    def before_validation(self, *, goes_on: bool) -> None:
        """Prove the graphs that have been in use, and give their memory to the validation.

        Whatever a shortage has cost since the start is tried again.
        """
        if goes_on and self._may_try:
            self._prove_together()
            if self._group.is_main and not self.obstacle:
                self._report("proved", f"A replay's gradient is {self._runner.finding}.")
        self.release()

    @property
    def _may_try(self) -> bool:
        is_held = self._crashes.held_until(ACCELERATION) is not None
        return not is_held and (not self.obstacle or self.obstacle.may_pass)

    def _turn_on(self) -> None:
        started, runner = time.monotonic(), self._runner
        self._prove_together()
        if self._group.is_main and not self.obstacle:
            seconds = round(time.monotonic() - started, 1)
            room, maker = runner.rooms[0], "device" if runner.decoding else "workers"
            message = (
                f"Accelerated after {seconds:.0f} s, in a shape of {room.seconds:.0f} s, with "
                f"features from the {maker}. A replay's gradient is {runner.finding}."
            )
            self._report("accelerated", message, start_seconds=seconds, **room._asdict())

    def _prove_together(self) -> None:
        def prove() -> Obstacle | None:
            obstacle = None
            self._crashes.enter(PROOF)
            try:
                self._runner.take_the_best_room(self._group.size)
                self._runner.prove(self._progress.position, self._progress.step + 1)
            except Unsupported as error:
                obstacle = _obstacle(error)
            self._crashes.leave()
            self._crashes.passed(PROOF)
            return obstacle

        self.obstacle = None
        self.agree(self._group.gather_from(prove))

    def _leave(self, obstacle: Obstacle) -> None:
        if self.obstacle:
            return
        if not obstacle.may_pass:
            self._watch.close()
            if self.is_required:
                raise Refused(
                    f"train.accelerate=true cannot be met: {obstacle.reason}. With "
                    "train.accelerate=auto or false the run takes the plain path."
                )
        self._turn_off(obstacle)

    def _turn_off(self, obstacle: Obstacle) -> None:
        self.obstacle, self._loader.ahead = obstacle, self._loader.reader
        self.release()
        if self._group.is_main:
            self._report("not_accelerated", f"The accelerated path is off: {obstacle.reason}.")


def _obstacle(error: Unsupported) -> Obstacle:
    return Obstacle(str(error), may_pass=isinstance(error, NoShapeFits))
