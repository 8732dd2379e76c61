"""One rank's accelerated passes, in the largest room that fits and has been proved."""

import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile
from typing import Protocol

import torch

from asr_core.accelerate.compiler import Compiler, check_machine
from asr_core.accelerate.path import PackedPath
from asr_core.accelerate.proof import Proof
from asr_core.accelerate.stages import check_model, or_unsupported
from asr_core.accelerate.static_shape import StaticShape, shape_for
from asr_core.accelerate.trials import Trial, draw_trials
from asr_core.batching.batcher import Batcher
from asr_core.batching.share import Share
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item, Plan, Position
from asr_core.data.load.reader import Reader
from asr_core.layers.packing import Unsupported
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory

_SAMPLED_UPDATES, _SAMPLED_EPOCHS = 300, 3
_MOST_RECORDINGS_IN_A_ROW = 4


class NoShapeFits(Unsupported):
    """Unlike the other causes, this one may pass."""


class _TooLarge(Exception):
    pass


class Work(Protocol):
    step: int

    def alignable(self, items: list[Item], examples: Examples) -> tuple[list[Item], Examples]: ...

    def add(self, examples: Examples, padded_seconds: float) -> None: ...

    def roll_back(self) -> bool: ...


class Runner:
    """All of it is local, and raises `Unsupported` if the plain path must take over.

    `decoding` is the workers' reader for as long as the device makes the features.
    """

    def __init__(
        self,
        proof: Proof,
        batcher: Batcher,
        decoding: Reader | None,
        plan: Plan,
        compiler: Compiler,
        memory: Memory,
        report: Report,
    ) -> None:
        self.decoding, self.finding = decoding, ""
        self.rooms: list[StaticShape] = []  # the one in use, and then the smaller ones
        self.generation = 0  # rises whenever weights or gradients may have moved in memory
        self._proof, self._batcher, self._loader, self._plan = proof, batcher, batcher.loader, plan
        self._compiler, self._memory, self._report = compiler, memory, report
        self._path: PackedPath | None = None
        self._recordings_in_a_row = 0
        self._full_room: StaticShape | None = None
        self._most_seconds = 0.0  # by what the preflight has found

    def take_the_best_room(self, ranks: int) -> None:
        """By the plan's beginning, so that each start of a run gets the same shape."""
        if self._full_room is None:
            check_machine(self._memory.device)
            check_model(self._proof.model)
            updates = islice(self._plan.updates_from(Position()), _SAMPLED_UPDATES)
            early = takewhile(lambda update: update.position.epoch < _SAMPLED_EPOCHS, updates)
            shares = (share for x in early for share in self._loader.cost.share_out(x.items, ranks))
            self._full_room = shape_for(shares, self._loader.reader)
            self._most_seconds = min(self._batcher.max_seconds, self._batcher.budget.limit)
        rooms = self._full_room.ever_smaller(min(self._most_seconds, self._batcher.ceiling))
        if rooms[:1] != self.rooms[:1]:
            self.release()
        self.rooms = rooms

    def prove(self, position: Position, step: int) -> None:
        """On utterances from `position` on, and with the graphs that are in use, if any are."""
        while not self._fits(partial(self._prove, position, step)):
            pass
        self._memory.release()

    def run(self, share: Share, work: Work, position: Position) -> bool:
        """False if an utterance is larger than any that the room was made for."""
        try:
            while not self._fits(partial(self._run, share, work)):
                self.prove(position, work.step)
                work.roll_back()
        except _TooLarge:
            return False
        return True

    def release(self) -> None:
        """The graphs are recorded again when they are next needed."""
        if self._path:
            self._path, self.generation = None, self.generation + 1
            self._memory.release()

    def _fits(self, work: Callable[[PackedPath], None]) -> bool:
        """If not, the room is given up."""
        if not self.rooms:
            raise NoShapeFits("memory does not hold its smallest shape")
        try:
            error = self._batcher.failure(lambda: work(self._current_path()), with_margin=False)
        except Unsupported as unsupported:
            if self._memory.device.type == "cuda":
                torch.cuda.synchronize()  # which raises if the GPU is lost, and that is a death
            if cause := unsupported.__cause__:
                self._compiler.forget("".join(traceback.format_exception(cause)))
            raise
        if error:
            self.release()
            self._batcher.retries += 1
            seconds = self.rooms.pop(0).seconds
            message = f"Out of memory on the accelerated path, in a shape of {seconds:.0f} s."
            self._report("oom", message, phase="accelerated", seconds=seconds, error=error)
        return not error

    def _current_path(self) -> PackedPath:
        known = self._loader.reader, self._compiler, self._memory.device
        self._path = self._path or PackedPath(self._proof.model, self.rooms[0], *known)
        return self._path

    def _prove(self, position: Position, step: int, path: PackedPath) -> None:
        def trials() -> Iterator[Trial]:
            updates = self._plan.updates_from(position)
            return draw_trials(updates, self._loader, self._proof.model, path.room)

        if self.decoding and (trial := next(trials(), None)):
            samples = self._loader.read(trial.items, self.decoding).examples
            try:
                if samples and samples.ids == trial.examples.ids:
                    self._proof.of_front_end(path, samples, trial.examples)
            except Unsupported as error:
                self.decoding = None
                self._report("front_end", f"The workers make the features, since {error}.")
        self._loader.ahead = self.decoding or self._loader.reader
        finding = self._proof.of_model(path, trials(), step)
        if not (finding or self.finding):  # later on, the trainer's own guards deal with that
            raise Unsupported("no micro-batch gives a finite gradient to prove it on")
        self.finding = finding or "not known, as the plain path's is not finite"

    def _run(self, share: Share, work: Work, path: PackedPath) -> None:
        if not share.items or not (usable := share.examples(share.items, or_samples=True)):
            return
        items, examples = work.alignable(*usable)
        if (pieces := path.room.cut(examples) if items else []) is None:
            raise _TooLarge
        before = path.stages.recordings
        for places in pieces:
            self._proof.tick()
            with or_unsupported("the loss"), path.running(examples.select(places), work.step) as x:
                work.add(x, path.room.seconds)
        has_changed = 0 < before < path.stages.recordings
        self.generation += has_changed
        self._recordings_in_a_row = self._recordings_in_a_row + 1 if has_changed else 0
        if self._recordings_in_a_row >= _MOST_RECORDINGS_IN_A_ROW:
            raise Unsupported("each update trains other parameters, or moves them in memory")
