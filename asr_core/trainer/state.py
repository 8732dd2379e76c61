"""How far a run has come, apart from its tensors."""

from dataclasses import asdict, dataclass, field
from typing import Any

from asr_core.checkpoint.ranking import Ranking
from asr_core.config import TrainConfig
from asr_core.data.load.plan import Plan, Position, Update


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    update: int = 0  # with `epoch`, the position in the plan
    validation_due: bool = False

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.update)

    def is_finished(self, train: TrainConfig) -> bool:
        limits = ((self.step, train.max_steps), (self.epoch, train.max_epochs))
        return any(limit is not None and count >= limit for count, limit in limits)

    def last_step(self, train: TrainConfig, plan: Plan) -> int:
        """The step at which the run ends; an estimate if epochs end it, as their sizes vary."""
        if self.is_finished(train):
            return self.step
        ends = [] if train.max_steps is None else [train.max_steps]
        if train.max_epochs is not None:
            updates = (train.max_epochs - self.epoch) * plan.updates_in(self.epoch)
            ends.append(self.step + updates - self.update)
        return min(ends)


@dataclass
class Best:
    value: float
    step: int
    higher_is_better: bool = False


@dataclass
class Meters:
    since_step: int = 0  # when they were last reset
    audio_seconds: float = 0.0
    wall_seconds: float = 0.0
    best: dict[str, Best] = field(default_factory=dict)  # of each score, so best_by may change

    def note(self, name: str, candidate: Best) -> None:
        badness, known = Ranking(name, candidate.higher_is_better).badness, self.best.get(name)
        if known is None or badness(candidate.value) < badness(known.value):
            self.best[name] = candidate

    def state_dict(self) -> dict[str, Any]:
        meters = asdict(self)
        best = meters.pop("best")
        return {"meters": meters, "best": best}

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Meters":
        best = {name: Best(**each) for name, each in state["best"].items()}
        return cls(**state["meters"], best=best)


@dataclass
class RunState:
    plan: dict[str, Any]  # what the position is a position in
    requests: dict[str, Any]  # the restore and the resets that have been carried out
    run: str | None  # shared by the checkpoints of one run, wherever they are moved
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
        return self.meters.best.get(self.best_by)

    @property
    def ranking(self) -> Ranking:
        return Ranking(self.best_by, self.best is not None and self.best.higher_is_better)

    def advance(self, update: Update, train: TrainConfig, *, is_step: bool) -> None:
        progress = self.progress
        progress.epoch, progress.update = update.following
        if is_step:
            progress.step += 1
            self.dev = None
        progress.validation_due = self.dev is None and (
            progress.is_finished(train)
            or falls_on(progress.step, train.validate_every_steps)
            or (update.ends_epoch and falls_on(progress.epoch, train.validate_every_epochs))
        )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self) | self.meters.state_dict()


def falls_on(count: int, every: int | None) -> bool:
    return every is not None and count % every == 0
