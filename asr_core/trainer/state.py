"""The progress and the scores of a run: what a checkpoint holds besides tensors.

The names of the fields here are the keys of state.json.
"""

from dataclasses import asdict, dataclass, field
from typing import Any, cast

from asr_core.checkpoint.ranking import Ranking
from asr_core.config import TrainConfig
from asr_core.data.load.plan import Plan, Position, Update
from asr_core.evaluation.validation import ValidationResult


@dataclass
class Progress:
    """The number of updates made, and the position in the data plan."""

    step: int = 0
    epoch: int = 0
    update: int = 0  # with `epoch`, the position in the plan
    validation_due: bool = False
    epochs_since_step: int = 0  # when the count of epochs was last reset
    validated_step: int | None = None  # the last one
    stalls: int = 0  # the validations since that of the best score

    # The step after which the recipe has left its loop. Each start reads it from `early_stop`, so
    # it has no annotation, which would put it in checkpoints.
    break_step = cast(int | None, None)

    @property
    def position(self) -> Position:
        """The place in the plan of the next update."""
        return Position(self.epoch, self.update)

    def is_finished(self, train: TrainConfig) -> bool:
        """Return whether the run has reached the end that the settings `train` give."""
        if self.has_left_loop or self.is_out_of_patience(train):
            return True
        if train.max_steps is not None and self.step >= train.max_steps:
            return True
        return train.max_epochs is not None and self.epoch >= train.max_epochs

    @property
    def has_left_loop(self) -> bool:
        """True if the recipe has ended the run at this step, with a `break`."""
        return self.break_step is not None and self.step >= self.break_step

    def is_out_of_patience(self, train: TrainConfig) -> bool:
        """Return whether the validation of this step has used up the patience of `train`."""
        if train.patience is None or self.validated_step != self.step:
            return False
        return self.stalls >= train.patience

    def last_step(self, train: TrainConfig, plan: Plan) -> int:
        """Return the step at which the settings `train` end a run over `plan`.

        It is an estimate if epochs end the run, since their sizes vary.
        """
        if self.is_finished(train):
            return self.step
        ends = [] if train.max_steps is None else [train.max_steps]
        if train.max_epochs is not None:
            updates = (train.max_epochs - self.epoch) * plan.updates_in(self.epoch)
            ends.append(self.step + updates - self.update)
        return min(ends)

    def planned_last_step(self, train: TrainConfig, plan: Plan) -> int:
        """Return `last_step` as it was when the first epoch began, which each start finds alike."""
        return Progress(self.epochs_since_step).last_step(train, plan)


@dataclass
class Best:
    """The best value of one score, and the step that has reached it."""

    value: float
    step: int
    higher_is_better: bool = False


@dataclass
class Meters:
    """The totals and best scores since the start, or since checkpoint.reset_meters."""

    since_step: int = 0  # when they were last reset
    audio_seconds: float = 0.0
    wall_seconds: float = 0.0
    best: dict[str, Best] = field(default_factory=dict)  # of each score, so best_by may change

    def update_best(self, name: str, candidate: Best) -> None:
        """Make `candidate` the best of the score `name`, if it beats the best so far."""
        ranking = Ranking(name, candidate.higher_is_better)
        best = self.best.get(name)
        if best is None or ranking.sort_key(candidate.value) < ranking.sort_key(best.value):
            self.best[name] = candidate

    def state_dict(self) -> dict[str, Any]:
        """Return the entries "meters" and "best" of state.json."""
        meters = asdict(self)
        best = meters.pop("best")
        return {"meters": meters, "best": best}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Meters":
        """Return the meters in a checkpoint's `state`."""
        best = {name: Best(**each) for name, each in state["best"].items()}
        return cls(**state["meters"], best=best)


@dataclass
class RunState:
    """The part of a run's state that is no tensor and is the same on all ranks."""

    plan: dict[str, Any]  # identifies the data plan that the position refers to
    requests: dict[str, Any]  # the restore and the resets that have been carried out
    run: str | None  # an id that the run's checkpoints share, wherever they are moved
    best_by: str
    progress: Progress = field(default_factory=Progress)
    meters: Meters = field(default_factory=Meters)
    dev: dict[str, Any] | None = None  # the scores of this very step, if it has been validated
    dev_set: str | None = None  # a digest of the set that the best scores are of
    given: dict[str, Any] | None = None  # which settings the run's commands have named
    model_signature: dict[str, list[float]] | None = None  # what its code and settings compute
    recipe_code: str | None = None  # a digest of the script that has made the last update
    model_since_step: int = 0  # when a change of the model was last accepted

    @property
    def best(self) -> Best | None:
        """The best value so far of the score that ranks checkpoints, if it has had one."""
        return self.meters.best.get(self.best_by)

    @property
    def ranking(self) -> Ranking:
        """The score that ranks checkpoints, with its direction."""
        return Ranking(self.best_by, self.best is not None and self.best.higher_is_better)

    def advance(self, update: Update, train: TrainConfig, *, is_step: bool) -> None:
        """Move past `update`, and decide by the settings `train` whether validation is due.

        `is_step` is False if all its utterances were set aside, so that the weights are unchanged.
        """
        progress = self.progress
        progress.epoch, progress.update = update.next_position
        if is_step:
            progress.step += 1
            self.dev = None
        progress.validation_due = self.dev is None and (
            progress.is_finished(train)
            or is_multiple(progress.step, train.validate_every_steps)
            or (update.ends_epoch and is_multiple(progress.epoch, train.validate_every_epochs))
        )

    def add_validation(self, result: ValidationResult) -> None:
        """Take the `result` of this step's validation. A second one does not count as a stall."""
        progress = self.progress
        self.dev = result.scores | result.counts
        progress.validation_due = False
        for name, value in result.scores.items():
            if value is not None:
                best = Best(value, progress.step, name in result.higher_is_better)
                self.meters.update_best(name, best)
        if self.best is None or self.best.step == progress.step:
            progress.stalls = 0
        elif progress.validated_step != progress.step:
            progress.stalls += 1
        progress.validated_step = progress.step

    def state_dict(self) -> dict[str, Any]:
        """Return the state as state.json holds it."""
        return asdict(self) | self.meters.state_dict()


def is_multiple(count: int, every: int | None) -> bool:
    """Return whether `count` is a multiple of `every`. None stands for never."""
    return every is not None and count % every == 0
