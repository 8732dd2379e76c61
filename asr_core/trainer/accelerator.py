"""When a rank takes the accelerated path, in which room, and when it leaves it."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from itertools import islice

import torch

from asr_core.accelerate.compiler import Compiler, check_machine
from asr_core.accelerate.optimizer import ReplayedStep
from asr_core.accelerate.path import PackedPath
from asr_core.accelerate.proof import Proof
from asr_core.accelerate.room import Room, room_for
from asr_core.accelerate.stages import check_model, or_unsupported
from asr_core.accelerate.trials import Trial, draw_trials
from asr_core.batching.batcher import Batcher
from asr_core.batching.share import Share
from asr_core.data.plan import Plan, Position
from asr_core.data.reader import Reader
from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.layers.packing import Unsupported
from asr_core.optim.own import OwnOptimizer
from asr_core.run.crashes import CrashLog
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory
from asr_core.trainer.backward import Accumulation
from asr_core.trainer.state import Progress

_PLACE = "the accelerated path's proof"
_SAMPLED_UPDATES = 300
_MOST_RECORDINGS_IN_A_ROW = 4
_NO_MEMORY = "memory does not hold its smallest shape"


@dataclass
class Accelerator:
    """Until `start` it is off. `start`, `before_validation` and `agree` are collectives.

    Running out of memory stays local, as on the plain path. A rank that has to leave the path
    takes the others with it at the end of the update.
    """

    is_required: bool
    proof: Proof
    batcher: Batcher
    decoding: Reader | str  # for the workers if the device makes the features; or why it cannot
    plan: Plan
    progress: Progress
    compiler: Compiler
    group: Group
    memory: Memory
    crashes: CrashLog
    report: Report
    _rooms: list[Room] = field(default_factory=list)  # the one in use, then smaller ones
    _first_rooms: list[Room] = field(default_factory=list)  # as they were after the start
    _path: PackedPath | None = None
    _step: ReplayedStep | None = None
    _watch: ExitStack = field(default_factory=ExitStack)
    _recordings_in_a_row: int = 0
    _finding: str = ""
    off_because: str | None = "it has not been started"

    def start(
        self, watch: AbstractContextManager[None], stack: ExitStack, death: str | None
    ) -> None:
        """`watch` is kept for as long as the path is on. `death` is that of the last start."""
        if death:
            return self._say_off(f"{death}. The next start tries it again")
        started = time.monotonic()
        stack.enter_context(self.compiler.cached())
        stack.callback(self.release)
        stack.enter_context(self._watch).enter_context(watch)
        self.memory.release()  # what the preflight has left
        self.memory.take_peak_mb()
        self._decide(self._begin)
        if self.off_because:
            return None
        self._first_rooms = list(self._rooms)
        if self.group.is_main:
            room, seconds = self._rooms[0], time.monotonic() - started
            where = f"in the workers, since {self.decoding}"
            where = where if isinstance(self.decoding, str) else "on the device"
            message = (
                f"Accelerated after {seconds:.0f} s, with micro-batches of {room.seconds:.0f} s. "
                f"A replay's gradient is {self._finding}. Features are made {where}."
            )
            self.report("accelerated", message, start_seconds=round(seconds, 1), **room._asdict())
        return None

    def run(self, share: Share, work: Accumulation) -> bool:
        """False if the plain path must do it. Then `work` is rolled back, and the graphs gone."""
        while not self.off_because:
            fitted: list[bool] = []
            reason = self._trying(lambda: fitted.append(self._run(share, work)))  # noqa: B023
            if fitted == [True]:
                return True
            work.roll_back()
            if fitted:
                break
            self._leave(reason or self._prove_in_the_largest_room())
        self.release()
        return False

    def optimizer_step(self, *, all_accelerated: bool) -> Callable[[int], None] | None:
        """It rounds in its own way, so either all ranks take it or none does."""
        optimizer = self.proof.optimization.optimizer
        if not all_accelerated or isinstance(optimizer, OwnOptimizer):
            self._step = None
        elif not self._step:
            tf32 = self.proof.precision != "fp32"
            self._step = ReplayedStep(optimizer, self.group.device, tf32=tf32)
        return self._step

    def agree(self, reasons: list[str | None]) -> None:
        """After an update, given each rank's `off_because`."""
        if (reason := next(filter(None, reasons), None)) and self._first_rooms:
            self._leave(reason)
            if reason != _NO_MEMORY:
                self._first_rooms = []

    def before_validation(self, *, goes_on: bool) -> None:
        """Prove the graphs that have been in use, and give their memory to the validation.

        What a shortage has cost since the start is tried again.
        """
        if goes_on and self._first_rooms:
            if self._rooms != self._first_rooms or self.off_because:
                self.release()
                self._rooms = list(self._first_rooms)
            self._decide(self._prove_in_the_largest_room)
            if self.group.is_main and not self.off_because:
                self.report("proved", f"A replay's gradient is {self._finding}.")
        self.release()

    def release(self) -> None:
        """The graphs are recorded again when they are next needed."""
        if self._path or self._step:
            self._path = self._step = None
            self.memory.release()

    def _decide(self, prove: Callable[[], str | None]) -> None:
        def locally() -> str | None:
            self.crashes.enter(_PLACE)
            reason = prove()
            self.crashes.leave()
            self.crashes.passed(_PLACE)
            return reason

        self.off_because, loader = None, self.batcher.loader
        reasons = self.group.gather_from(locally)
        loader.ahead = loader.reader if isinstance(self.decoding, str) else self.decoding
        self._leave(next(filter(None, reasons), None))
        self.agree(reasons)

    def _begin(self) -> str | None:
        try:
            check_machine(self.group.device)
            check_model(self.proof.model)
        except Unsupported as error:
            return str(error)
        # From the plan's beginning, so that each start of a run gets the same shape.
        loader, size = self.batcher.loader, self.group.size
        updates = islice(self.plan.updates_from(Position()), _SAMPLED_UPDATES)
        first_epochs = (x for x in updates if x.position.epoch < 3)
        shares = (share for x in first_epochs for share in loader.cost.share_out(x.items, size))
        most_seconds = min(self.batcher.max_seconds, self.batcher.limit)
        self._rooms = room_for(shares, loader.reader).ever_smaller(most_seconds)
        return self._prove_in_the_largest_room()

    def _prove_in_the_largest_room(self) -> str | None:
        """Returns why the path cannot be taken, if it cannot."""
        while self._rooms:
            room = self._rooms[0]
            if (reason := self._trying(self._prove)) or self._rooms[:1] == [room]:
                return reason
        return _NO_MEMORY

    def _prove(self) -> None:
        path, step = self._current_path(), self.progress.step + 1
        if not isinstance(self.decoding, str) and (trial := next(self._trials(), None)):
            try:
                samples = self.batcher.loader.read(trial.items, self.decoding).examples
                if samples and samples.ids == trial.examples.ids:
                    with or_unsupported("it"):
                        self.proof.of_front_end(path, samples, trial.examples)
            except Unsupported as error:
                self.decoding, self.batcher.loader.ahead = str(error), self.batcher.loader.reader
                self.report("front_end", f"The device's front end is off: {error}.")
        finding = self.proof.of_model(path, self._trials(), step)
        if not (finding or self._finding):
            raise Unsupported("no micro-batch gives a finite gradient to prove it on")
        self._finding = finding or "not known, as the plain path's is not finite"
        self.memory.release()

    def _trials(self) -> Iterator[Trial]:
        updates = self.plan.updates_from(self.progress.position)
        return draw_trials(updates, self.batcher.loader, self.proof.model, self._rooms[0])

    def _run(self, share: Share, work: Accumulation) -> bool:
        path = self._current_path()
        if not share.items or not (usable := share.examples(share.items, or_samples=True)):
            return True
        items, examples = work.alignable(*usable)
        if (pieces := path.room.cut(examples) if items else []) is None:
            return False
        before = path.stages.recordings
        for places in pieces:
            with path.running(examples.select(places), work.step) as ready:
                work.add(ready, path.room.seconds)
        has_changed = 0 < before < path.stages.recordings
        self._recordings_in_a_row = self._recordings_in_a_row + 1 if has_changed else 0
        if has_changed:
            self._step = None
        if self._recordings_in_a_row >= _MOST_RECORDINGS_IN_A_ROW:
            raise Unsupported("each update trains other parameters, or moves them in memory")
        return True

    def _current_path(self) -> PackedPath:
        known = self.batcher.loader.reader, self.compiler, self.group.device
        self._path = self._path or PackedPath(self.proof.model, self._rooms[0], *known)
        return self._path

    def _trying(self, work: Callable[[], None]) -> str | None:
        """Returns why the path is unsupported. If memory runs out, the room is given up."""
        try:
            error = self.batcher.failure(work, with_margin=False)
        except Unsupported as unsupported:
            if self.group.device.type == "cuda":
                torch.cuda.synchronize()  # which raises if the GPU is lost, and that is a death
            if cause := unsupported.__cause__:
                self.compiler.forget("".join(traceback.format_exception(cause)))
            return str(unsupported)
        if error:
            self.release()
            self.batcher.retries += 1
            seconds = self._rooms.pop(0).seconds
            message = f"Out of memory on the accelerated path, in a shape of {seconds:.0f} s."
            self.report("oom", message, phase="accelerated", seconds=seconds, error=error)
        return None

    def _leave(self, reason: str | None) -> None:
        if not reason or self.off_because:
            return
        self.release()
        self.batcher.loader.ahead = self.batcher.loader.reader
        if reason != _NO_MEMORY:
            self._watch.close()
            if self.is_required:
                raise Refused(
                    f"train.accelerate=true cannot be met: {reason}. With train.accelerate=auto "
                    "or false the run takes the plain path."
                )
        self._say_off(reason)

    def _say_off(self, reason: str) -> None:
        self.off_because = reason
        if self.group.is_main:
            self.report("not_accelerated", f"The accelerated path is off: {reason}.")
