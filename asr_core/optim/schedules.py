"""Learning-rate schedules. None depends on when training ends, so a run can be extended."""

import math
from dataclasses import dataclass

from asr_core.errors import require, require_choice, require_not_negative, require_positive

_NOAM = ("warmup_steps", "factor", "model_size")
_BY_EPOCH = ("decay_per_epoch", "first_decay_epoch", "epoch_length")
SCHEDULE_KEYS = {
    "constant": (),
    "noam": _NOAM,
    "moam": _NOAM,
    "foam": ("warmup_steps", "knee_factor"),
    "gloam": ("warmup_steps", *_BY_EPOCH),
    "epoch_decay": _BY_EPOCH,
    "tri_stage": ("warmup_steps", "hold_steps", "decay_steps", "initial_scale", "final_scale"),
}


@dataclass
class ScheduleConfig:
    name: str = "noam"
    warmup_steps: int = 25_000
    factor: float | None = None  # if set, the peak is factor / sqrt(model_size * warmup_steps)
    model_size: int = 256
    knee_factor: float = 5.0
    decay_per_epoch: float = 0.85
    first_decay_epoch: int = 1
    epoch_length: int = 1  # how many passes over the data the schedule counts as one epoch
    hold_steps: int = 100_000
    decay_steps: int = 125_000
    initial_scale: float = 0.01
    final_scale: float = 0.05

    def __post_init__(self) -> None:
        require_choice("schedule.name", self.name, SCHEDULE_KEYS)
        require_positive("schedule", self, *_NOAM, "knee_factor", "epoch_length", "decay_steps")
        require_not_negative("schedule", self, "first_decay_epoch", "hold_steps", "initial_scale")
        for key in ("decay_per_epoch", "final_scale"):
            value = getattr(self, key)
            require(0 < value <= 1, f"schedule.{key}", value, "above 0 and at most 1")


def learning_rate(config: ScheduleConfig, peak: float, step: int, epoch: int) -> float:
    """The rate for optimizer step `step` (from 1) in `epoch` (from 0)."""
    warmed = step / config.warmup_steps
    inverse_root = min(warmed, warmed**-0.5)
    decays = max(0, epoch // config.epoch_length + 1 - config.first_decay_epoch)
    match config.name:
        case "noam" | "moam":
            if config.factor is not None:
                peak = config.factor / math.sqrt(config.model_size * config.warmup_steps)
            return float(peak * inverse_root)
        case "foam":
            knee = config.knee_factor
            falling = math.sqrt((2 + 1 / knee) / (1 + warmed + warmed**2 / knee))
            return peak * (warmed if warmed <= 1 else falling)
        case "gloam":
            return float(peak * inverse_root * config.decay_per_epoch**decays)
        case "epoch_decay":
            return peak * config.decay_per_epoch**decays
        case "tri_stage":
            if warmed < 1:
                return peak * (config.initial_scale + (1 - config.initial_scale) * warmed)
            decayed = (step - config.warmup_steps - config.hold_steps) / config.decay_steps
            return float(peak * config.final_scale ** min(1.0, max(0.0, decayed)))
    return peak


@dataclass
class Schedule:
    """The schedule's own counters, which can be reset apart from the run's."""

    config: ScheduleConfig
    peak: float
    steps: int = 0
    epoch: int = 0

    @property
    def next_rate(self) -> float:
        return learning_rate(self.config, self.peak, self.steps + 1, self.epoch)

    def state_dict(self) -> dict[str, int]:
        return {"steps": self.steps, "epoch": self.epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.steps, self.epoch = state["steps"], state["epoch"]
