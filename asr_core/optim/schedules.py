"""Learning-rate schedules. Only `fitted` depends on when training ends."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

from asr_core.errors import (
    Refused,
    require,
    require_choice,
    require_fraction,
    require_not_negative,
    require_positive,
)
from asr_core.optim.targets import resolve_target

_NOAM_KEYS = ("warmup_steps", "factor", "model_size")
_EPOCH_KEYS = ("decay_per_epoch", "first_decay_epoch", "epoch_length")
SCHEDULE_KEYS = {
    "constant": (),
    "noam": _NOAM_KEYS,
    "moam": _NOAM_KEYS,
    "foam": ("warmup_steps", "knee_factor"),
    "gloam": ("warmup_steps", *_EPOCH_KEYS),
    "epoch_decay": _EPOCH_KEYS,
    "tri_stage": ("warmup_steps", "hold_steps", "decay_steps", "initial_scale", "final_scale"),
    "cosine": ("warmup_steps", "decay_steps", "final_scale"),
    "linear": ("warmup_steps", "decay_steps", "final_scale"),
    "fitted": ("warmup_share", "final_scale"),
    "eden": ("warmup_steps", "initial_scale", "lr_batches", "lr_epochs", "epoch_steps"),
    "custom": ("target", "args"),
}
Factor = Callable[[int, int], float]  # of the step, from 1, and the epoch, from 0


@dataclass
class ScheduleConfig:
    """The learning-rate schedule, which a command chooses with `schedule=NAME`.

    A key that the chosen schedule does not use is refused.

    Attributes:
        name: The kind of schedule. Choose it with `schedule=NAME`, which also sets that schedule's
            defaults.
        warmup_steps (updates): The length of the linear warm-up.
        factor (factor): If it is set, the peak is `factor / sqrt(model_size * warmup_steps)` in
            place of `optim.lr`, as in Noam's formula.
        model_size (channels): The model's width in that formula.
        knee_factor (multiple of the warm-up): About the step at which Foam's decay turns from an
            inverse square root into an inverse.
        decay_per_epoch (factor for each epoch): What the learning rate is multiplied by in each
            epoch, once the decay has begun.
        first_decay_epoch (epoch): The first epoch, counted from 0, that has a decayed learning
            rate.
        epoch_length (epochs): How many passes over the data the schedule counts as one epoch.
        hold_steps (updates): How long the learning rate stays at its peak after the warm-up.
        decay_steps (updates): How long it then takes to fall to `schedule.final_scale`.
        initial_scale (fraction of the peak): Where the warm-up begins.
        final_scale (fraction of the peak): Where the decay ends, and the learning rate then stays.
        warmup_share (fraction of the run): The length of the warm-up of `schedule=fitted`, which
            then falls in a straight line until the run ends. It follows `train.max_steps` or
            `train.max_epochs`, so extending a run raises its learning rate again.
        lr_batches (updates): Eden's rate falls as the inverse square root of the step, from about
            this one on.
        lr_epochs (epochs of `schedule.epoch_steps`): It falls likewise with the number of finished
            epochs, from about this one on.
        epoch_steps (updates): What Eden counts as an epoch, whatever the size of the corpus. The
            default is about one of LibriSpeech at three speeds in icefall's published runs.
        target: The dotted name of a function `target(step, epoch, **args)` that returns the factor
            on the peak.
        args: Further arguments of that function, as in `schedule.args.half_life=1000`.
    """

    name: str = "noam"
    warmup_steps: int = 25_000
    factor: float | None = None
    model_size: int = 256
    knee_factor: float = 5.0
    decay_per_epoch: float = 0.85
    first_decay_epoch: int = 1
    epoch_length: int = 1
    hold_steps: int = 100_000
    decay_steps: int = 125_000
    initial_scale: float = 0.01
    final_scale: float = 0.05
    target: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    warmup_share: float = field(default=0.1, kw_only=True)
    lr_batches: float = field(default=7500.0, kw_only=True)
    lr_epochs: float = field(default=3.5, kw_only=True)
    epoch_steps: int = field(default=3000, kw_only=True)

    def __post_init__(self) -> None:
        require_choice("schedule.name", self.name, SCHEDULE_KEYS)
        require_positive(
            "schedule", self, *_NOAM_KEYS, "knee_factor", "epoch_length", "decay_steps"
        )
        require_not_negative("schedule", self, "first_decay_epoch", "hold_steps", "initial_scale")
        require_positive("schedule", self, "lr_batches", "lr_epochs", "epoch_steps")
        require_fraction("schedule", self, "warmup_share")
        has_target = self.name != "custom" or bool(self.target)
        require(
            has_target, "schedule.target", "null", "a function's dotted name, as schedule=custom"
        )
        for key in ("decay_per_epoch", "final_scale"):
            may_be_zero = key == "final_scale" and self.name in ("cosine", "linear", "fitted")
            value = getattr(self, key)
            if value == 0 and may_be_zero:
                continue
            require(0 < value <= 1, f"schedule.{key}", value, "above 0 and at most 1")


def peak_rate(config: ScheduleConfig, lr: float) -> float:
    """Return the highest rate of a built-in schedule, which is `lr` unless Noam's factor is set."""
    if config.factor is None or "factor" not in SCHEDULE_KEYS[config.name]:
        return lr
    return config.factor / math.sqrt(config.model_size * config.warmup_steps)


def learning_rate(config: ScheduleConfig, peak: float, step: int, epoch: int) -> float:
    """Return the learning rate of a built-in schedule.

    Args:
        config: The schedule and its settings.
        peak: The highest rate, unless `config.factor` replaces it.
        step: The optimizer's step, from 1.
        epoch: The epoch, from 0.
    """
    warmup_fraction = step / config.warmup_steps
    inverse_root = min(warmup_fraction, warmup_fraction**-0.5)
    decays = max(0, epoch // config.epoch_length + 1 - config.first_decay_epoch)
    match config.name:
        case "noam" | "moam":
            return float(peak_rate(config, peak) * inverse_root)
        case "foam":
            if warmup_fraction <= 1:
                return peak * warmup_fraction
            knee = config.knee_factor
            divisor = 1 + warmup_fraction + warmup_fraction**2 / knee
            return peak * math.sqrt((2 + 1 / knee) / divisor)
        case "gloam":
            return float(peak * inverse_root * config.decay_per_epoch**decays)
        case "epoch_decay":
            return peak * config.decay_per_epoch**decays
        case "tri_stage":
            if warmup_fraction < 1:
                return peak * (config.initial_scale + (1 - config.initial_scale) * warmup_fraction)
            decayed = (step - config.warmup_steps - config.hold_steps) / config.decay_steps
            return float(peak * config.final_scale ** min(1.0, max(0.0, decayed)))
        case "cosine" | "linear" | "fitted":
            if warmup_fraction < 1:
                return peak * warmup_fraction
            decayed = min(1.0, (step - config.warmup_steps) / config.decay_steps)
            left = (1 + math.cos(math.pi * decayed)) / 2 if config.name == "cosine" else 1 - decayed
            return peak * (left + (1 - left) * config.final_scale)
        case "eden":
            return peak * _eden_factor(config, step)
    return peak


def _eden_factor(config: ScheduleConfig, step: int) -> float:
    """Return the factor of icefall's Eden at `step`."""
    epochs = (step - 1) // config.epoch_steps
    decay = math.hypot(1, step / config.lr_batches) * math.hypot(1, epochs / config.lr_epochs)
    warm_up = config.initial_scale + (1 - config.initial_scale) * step / config.warmup_steps
    return min(1.0, warm_up) / math.sqrt(decay)


def resolve_factor(config: ScheduleConfig, given: Factor | None) -> Factor | None:
    """Return the custom schedule: the recipe's `given` one, or the one that `config` names.

    The result is None if a built-in schedule applies.
    """
    if config.name != "custom":
        return given
    if given:
        raise Refused("This recipe has a schedule of its own, so drop schedule=custom.")
    function = resolve_target("schedule.target", config.target or "")
    try:
        inspect.signature(function).bind(1, 0, **config.args)
    except TypeError as error:
        raise Refused(
            f"schedule.target={config.target} must take the step, the epoch and "
            f"schedule.args={config.args} ({error}), and return the factor on the learning rate."
        ) from error
    return partial(function, **config.args)


@dataclass
class Schedule:
    """A schedule with its own counters, which can be reset independently of the run's."""

    config: ScheduleConfig
    peak: float
    factor: Factor | None = None  # in place of `config`
    steps: int = 0
    epoch: int = 0

    def fit(self, remaining: int) -> None:
        """Stretch `schedule=fitted` so that it ends after `remaining` more steps."""
        if self.config.name == "fitted":
            length = self.steps + remaining
            warmup = max(1, round(self.config.warmup_share * length))
            decay = max(1, length - warmup)
            self.config = replace(self.config, warmup_steps=warmup, decay_steps=decay)

    @property
    def next_rate(self) -> float:
        """The learning rate of the next step."""
        step = self.steps + 1
        if self.factor is None:
            return learning_rate(self.config, self.peak, step, self.epoch)
        factor = self.factor(step, self.epoch)
        if not (isinstance(factor, Real) and 0 <= float(factor) < math.inf):
            raise Refused(
                f"The schedule gives {factor!r} for step {step} in epoch {self.epoch}. It must "
                "give a number of 0 or more."
            )
        return self.peak * float(factor)

    def state_dict(self) -> dict[str, int]:
        """Return the counters."""
        return {"steps": self.steps, "epoch": self.epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Restore a `state` that `state_dict` has returned."""
        self.steps = state["steps"]
        self.epoch = state["epoch"]
