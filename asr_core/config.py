"""A run's whole configuration. A recipe's subclass adds its model and its loss."""

import logging
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any, cast

import yaml

from asr_core.checkpoint.config import CheckpointConfig
from asr_core.data.config import DataConfig
from asr_core.decoding.config import DecodeConfig
from asr_core.distributed.group import DistributedConfig
from asr_core.errors import require, require_choice, require_not_negative, require_positive
from asr_core.features.config import FeatureConfig
from asr_core.lattices.install import require_k2
from asr_core.optim.build import OptimConfig
from asr_core.optim.schedules import ScheduleConfig
from asr_core.run.memory import MemoryConfig
from asr_core.tokenizer import TextConfig, TokenizerConfig

log = logging.getLogger(__name__)


@dataclass
class TrainConfig:
    batch_seconds: float = 800.0
    micro_batch_seconds: float | None = None
    max_steps: int | None = None
    max_epochs: int | None = 60
    max_minutes: float | None = None
    clip_norm: float | None = 5.0
    max_set_aside: float = 0.1
    validate_every_steps: int | None = None
    validate_every_epochs: int | None = 1
    log_every_steps: int = 50
    log_utterances: bool = False
    best_by: str = "auto"  # a start replaces this with the run's own, or with the text's rate
    ema_decay: float | None = None
    accelerate: Any = None  # false, auto or true. A start replaces None with the run's own.

    def __post_init__(self) -> None:
        require_positive("train", self, "batch_seconds", "micro_batch_seconds", "clip_norm")
        require_positive("train", self, "max_epochs", "max_minutes", "log_every_steps")
        require_positive("train", self, "validate_every_steps", "validate_every_epochs")
        require_not_negative("train", self, "max_steps", "max_set_aside")
        require(self.max_set_aside < 1, "train.max_set_aside", self.max_set_aside, "below 1")
        decay = self.ema_decay
        require(decay is None or 0 < decay < 1, "train.ema_decay", decay, "above 0 and below 1")
        is_known = isinstance(self.accelerate, bool) or self.accelerate in (None, "auto")
        require(is_known, "train.accelerate", self.accelerate, "false, auto or true")
        ends = self.max_steps is not None or self.max_epochs is not None
        require(ends, "train.max_steps", "null", "set when train.max_epochs is not")


@dataclass(frozen=True)
class Given:
    """What the commands of a run have named, which its later commands may then leave out."""

    keys: list[str]
    groups: dict[str, str]  # such as {"exp": "tiny"}
    kept: list[str] = field(default_factory=list)  # what this command has left out, as key=value

    def state_dict(self) -> dict[str, Any]:
        return {"keys": self.keys, "groups": self.groups}

    def announce(self) -> None:
        if self.kept:
            log.info(
                f"The run keeps what this command leaves out: {' '.join(self.kept)}. "
                "To change a setting, or to go back to its default, name it."
            )


@dataclass
class RunConfig:
    recipe: str = "recipe"  # the launcher sets the folder's name; default paths are made from it
    exp_dir: str = "exp/${recipe}/default"
    seed: int = 42
    device: str = "auto"
    precision: str = "auto"  # a start replaces this with what it has chosen
    data: DataConfig = field(default_factory=DataConfig)
    text: TextConfig = field(default_factory=TextConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    features: FeatureConfig = field(default_factory=FeatureConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)

    given = cast(Given | None, None)  # no setting, but the launcher's word on the others

    def __post_init__(self) -> None:
        require(bool(self.exp_dir), "exp_dir", "''", "a folder")
        require_choice("device", self.device, ("auto", "cpu", "cuda"))
        require_choice("precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        if self.decode.checkpoint in ("last", "best"):  # retention keeps what averaging needs
            key = f"keep_{self.decode.checkpoint}"
            if self.decode.average > 1:
                setattr(
                    self.checkpoint, key, max(getattr(self.checkpoint, key), self.decode.average)
                )

    def check_installed(self, stage: str) -> None:
        """Refuse now what would fail later for want of a package. The launcher calls this."""
        if self.decode.method == "hlg":
            require_k2("decode.method=hlg", self.device)


def to_yaml(cfg: RunConfig) -> str:
    return yaml.safe_dump(asdict(cfg), sort_keys=False, allow_unicode=True)


def flatten(
    settings: dict[str, Any],
    prefix: str = "",
    whole: Collection[str] = ("optim.args", "schedule.args"),
) -> dict[str, Any]:
    """Nested settings under their dotted keys. Those in `whole` are dicts with keys of any name."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        is_section = isinstance(value, dict) and f"{prefix}{key}" not in whole
        flat |= (
            flatten(value, f"{prefix}{key}.", whole) if is_section else {f"{prefix}{key}": value}
        )
    return flat


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    """`key: old -> new` for each setting that both have, with different values."""
    old, new = flatten(old, prefix), flatten(new, prefix)
    return [f"{key}: {old[key]} -> {new[key]}" for key in new if old.get(key, new[key]) != new[key]]
