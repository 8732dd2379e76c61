"""One rank's accelerated passes, in the largest static shape that fits and passes the check."""

import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile
from typing import Protocol

import torch

from asr_core.accelerate.compiler import Compiler, check_machine
from asr_core.accelerate.equivalence import EquivalenceCheck
from asr_core.accelerate.path import PackedPath
from asr_core.accelerate.stages import check_model, errors_as_unsupported
from asr_core.accelerate.static_shape import StaticShape, choose_shape
from asr_core.accelerate.trials import Trial, draw_trials
from asr_core.batching.batcher import Batcher
from asr_core.batching.share import RankBatch
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item, Plan, Position
from asr_core.data.load.reader import Reader
from asr_core.layers.packing import Unsupported
from asr_core.models.base import SpeechModel
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory

_SAMPLED_UPDATES = 300
_SAMPLED_EPOCHS = 3
_MAX_RECAPTURES_IN_A_ROW = 4


class NoShapeFits(Unsupported):
    """Memory holds none of the shapes. Unlike the other causes, this one may be temporary."""


class _TooLarge(Exception):
    """An utterance is longer than any that the shape was made for."""


class Work(Protocol):
    """The gradient accumulation of one update on this rank."""

    step: int

    def alignable(self, items: list[Item], examples: Examples) -> tuple[list[Item], Examples]:
        """Return those of the `items` and their `examples` whose transcripts fit their frames."""

    def add(self, examples: Examples, padded_seconds: float) -> None:
        """Add the loss and the gradient of `examples`, which take up `padded_seconds`."""

    def roll_back(self) -> bool:
        """Discard all that has been added."""


def explain_unsuited(model: SpeechModel, device: torch.device) -> str | None:
    """Say why this path cannot take `model` on `device`, if that shows without trying."""
    try:
        check_machine(device)
        check_model(model)
    except Unsupported as reason:
        return str(reason)
    return None


class Runner:
    """The accelerated path of one rank.

    Its methods hold no collective, and raise `Unsupported` if the plain path must take over.
    `sample_reader` is the workers' reader for as long as the device makes the features.
    """

    def __init__(
        self,
        checker: EquivalenceCheck,
        batcher: Batcher,
        decoding: Reader | None,
        plan: Plan,
        compiler: Compiler,
        memory: Memory,
        report: Report,
    ) -> None:
        self.sample_reader = decoding
        self.check_summary = ""  # how near a replay came to the plain path in the last check
        self.shapes: list[StaticShape] = []  # the one in use, and then the smaller ones
        self.generation = 0  # It rises whenever weights or gradients may have moved in memory.
        self._checker = checker
        self._batcher = batcher
        self._loader = batcher.loader
        self._plan = plan
        self._compiler = compiler
        self._memory = memory
        self._report = report
        self._path: PackedPath | None = None
        self._recaptures_in_a_row = 0
        self._full_shape: StaticShape | None = None
        self._max_seconds = 0.0  # the limit that the preflight has found

    def select_shape(self, ranks: int) -> None:
        """Choose the largest shape within the limits on memory, for one of so many `ranks`.

        It is sized on the plan's first updates, so that each start of a run gets the same shape.
        """
        if self._full_shape is None:
            reason = explain_unsuited(self._checker.model, self._memory.device)
            if reason:
                raise Unsupported(reason)
            updates = islice(self._plan.updates_from(Position()), _SAMPLED_UPDATES)
            early = takewhile(lambda update: update.position.epoch < _SAMPLED_EPOCHS, updates)
            shares = (
                share
                for x in early
                for share in self._loader.cost.split_among_ranks(x.items, ranks)
            )
            self._full_shape = choose_shape(shares, self._loader.reader)
            self._max_seconds = min(self._batcher.max_seconds, self._batcher.budget.limit)
        shapes = self._full_shape.fallbacks(min(self._max_seconds, self._batcher.ceiling))
        if shapes[:1] != self.shapes[:1]:
            self.release()
        self.shapes = shapes

    def check_equivalence(self, position: Position, step: int) -> None:
        """Check the path at `step`, on utterances from `position` on.

        The check uses the graphs that are in use, if there are any.
        """
        while not self._try_shape(partial(self._check, position, step)):
            pass
        self._memory.release()

    def run(self, share: RankBatch, work: Work, position: Position) -> bool:
        """Add the gradient of `share` to `work`, or return False if an utterance is too long.

        If memory runs out, a smaller shape is checked on the utterances from `position` on, and the
        share is run again.
        """
        try:
            while not self._try_shape(partial(self._run, share, work)):
                self.check_equivalence(position, work.step)
                work.roll_back()
        except _TooLarge:
            return False
        return True

    def release(self) -> None:
        """Free the graphs' memory. They are captured again when they are next needed."""
        if self._path:
            self._path = None
            self.generation = self.generation + 1
            self._memory.release()

    def _try_shape(self, work: Callable[[PackedPath], None]) -> bool:
        """Run `work` in the current shape. If memory runs out, drop that shape and return False."""
        if not self.shapes:
            raise NoShapeFits("memory does not hold its smallest shape")
        try:
            error = self._batcher.catch_oom(lambda: work(self._current_path()), with_margin=False)
        except Unsupported as unsupported:
            if self._memory.device.type == "cuda":
                torch.cuda.synchronize()  # This raises if the GPU is lost, which is a crash.
            cause = unsupported.__cause__
            if cause:
                self._compiler.clear_cache("".join(traceback.format_exception(cause)))
            raise
        if error:
            self.release()
            self._batcher.retries += 1
            seconds = self.shapes.pop(0).seconds
            message = f"Out of memory on the accelerated path, in a shape of {seconds:.0f} s."
            self._report("oom", message, phase="accelerated", seconds=seconds, error=error)
        return not error

    def _current_path(self) -> PackedPath:
        if not self._path:
            reader = self._loader.reader
            device = self._memory.device
            self._path = PackedPath(
                self._checker.model, self.shapes[0], reader, self._compiler, device
            )
        return self._path

    def _check(self, position: Position, step: int, path: PackedPath) -> None:
        def trials() -> Iterator[Trial]:
            updates = self._plan.updates_from(position)
            return draw_trials(updates, self._loader, self._checker.model, path.shape)

        trial = next(trials(), None) if self.sample_reader else None
        if trial:
            samples = self._loader.read(trial.items, self.sample_reader).examples
            try:
                if samples and samples.ids == trial.examples.ids:
                    self._checker.check_front_end(path, samples, trial.examples)
            except Unsupported as error:
                self.sample_reader = None
                self._report("front_end", f"The workers make the features, since {error}.")
        self._loader.prefetch_reader = self.sample_reader or self._loader.reader
        finding = self._checker.check_model(path, trials(), step)
        if not (finding or self.check_summary):
            # After the first check, the trainer's guards handle it.
            raise Unsupported("no micro-batch gives a finite gradient to prove it on")
        self.check_summary = finding or "not known, as the plain path's is not finite"

    def _run(self, share: RankBatch, work: Work, path: PackedPath) -> None:
        usable = share.examples(share.items, or_samples=True) if share.items else None
        if not usable:
            return
        items, examples = work.alignable(*usable)
        pieces = path.shape.cut(examples) if items else []
        if pieces is None:
            raise _TooLarge
        captures_before = path.stages.num_captures
        for indices in pieces:
            self._checker.heartbeat()
            with (
                errors_as_unsupported("the loss"),
                path.running(examples.select(indices), work.step) as micro_batch,
            ):
                work.add(micro_batch, path.shape.seconds)
        if 0 < captures_before < path.stages.num_captures:
            self.generation += 1
            self._recaptures_in_a_row += 1
        else:
            self._recaptures_in_a_row = 0
        if self._recaptures_in_a_row >= _MAX_RECAPTURES_IN_A_ROW:
            raise Unsupported("each update trains other parameters, or moves them in memory")
