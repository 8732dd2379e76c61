"""The configuration of a run. A recipe subclasses it to add its model and its loss."""

import logging
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any, cast

import yaml

from asr_core.checkpoint.config import CheckpointConfig
from asr_core.data.config import DataConfig
from asr_core.decoding.config import DecodeConfig
from asr_core.distributed.config import DistributedConfig
from asr_core.errors import require, require_choice, require_not_negative, require_positive
from asr_core.features.config import FeatureConfig
from asr_core.lattices.install import require_k2
from asr_core.optim.build import OptimConfig
from asr_core.optim.schedules import ScheduleConfig
from asr_core.run.memory import MemoryConfig
from asr_core.tokenizer import TextConfig, TokenizerConfig

log = logging.getLogger(__name__)
# These settings and sections describe the machine or the job, and not the experiment.
MACHINE_KEYS = (
    "exp_dir",
    "device",
    "distributed",
    "memory",
    "data.num_workers",
    "train.max_minutes",
    "train.micro_batch_seconds",
)


@dataclass
class TrainConfig:
    """The batch size, the length of the run, validation and logging.

    Attributes:
        batch_seconds (seconds of audio): The total batch size of one update, over all GPUs:
            icefall's `max_duration` x GPUs x accumulation steps. Utterances are bucketed by
            duration. One that is longer than this makes an update by itself.
        micro_batch_seconds (seconds of padded audio): The most that one forward pass may hold.
            Gradient accumulation makes up the rest of the batch. With `null` the limit is learnt
            from out-of-memory errors; it is then at most 50 on a CPU, and at most
            `train.batch_seconds` in validation and decoding.
        max_steps (updates): The step at which the run ends. Raise it to extend a finished run. If a
            command sets only one of this and `train.max_epochs`, the preset's value of the other is
            dropped.
        max_epochs (epochs): The number of passes over the training set after which the run ends.
        max_minutes (minutes): The time limit of each job. After the first update that ends later,
            the run saves and exits with status 75.
        clip_norm (L2 norm): Gradient clipping: the bound on the norm of the gradient of the loss
            per frame. `null` turns it off.
        max_set_aside (fraction): The largest share of the last 1,000 utterances that may be skipped
            as faulty during training. Above it, the run saves and exits with status 2. Fewer than
            100 utterances count as 100.
        validate_every_steps (updates): The interval between validations. The last step is always
            validated.
        validate_every_epochs (epochs): The same interval in epochs. Either or both may be set.
        log_every_steps (updates): The interval between progress lines in the log. There is also at
            least one a minute.
        log_utterances: Whether each line of `metrics.jsonl` lists the ids of its utterances.
        best_by: The dev score that ranks checkpoints: `wer`, `cer`, `mer`, `loss`, a part of the
            loss such as `ctc_loss`, or a recipe's own metric. With `auto` a new run takes the error
            rate that suits the script of its dev set, and a resumed run keeps its own.
        ema_decay (factor for each update): Keep an exponential moving average (EMA) of the weights
            with this decay, such as 0.999. Validation, decoding and exports then use the average.
        accelerate: Whether to train on the accelerated path, with packed batches, `torch.compile`
            and CUDA graphs. `auto` takes it on a GPU where the model allows, and `true` insists.
            With `null` a new run takes `auto`, and a resumed run keeps its own.
        patience (validations): Early stopping: the run finishes after so many validations in a row
            without a better `train.best_by`. Raise it, or set `null`, to let such a run go on.
        trackers: Any of `mlflow` and `wandb`, which then get the settings and the curves beside
            TensorBoard. Their own environment variables say where.
    """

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
    best_by: str = "auto"
    ema_decay: float | None = None
    accelerate: Any = None
    patience: int | None = None
    trackers: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_positive("train", self, "batch_seconds", "micro_batch_seconds", "clip_norm")
        require_positive("train", self, "max_epochs", "max_minutes", "log_every_steps")
        require_positive("train", self, "validate_every_steps", "validate_every_epochs", "patience")
        require_not_negative("train", self, "max_steps", "max_set_aside")
        require(self.max_set_aside < 1, "train.max_set_aside", self.max_set_aside, "below 1")
        decay = self.ema_decay
        require(decay is None or 0 < decay < 1, "train.ema_decay", decay, "above 0 and below 1")
        is_known = isinstance(self.accelerate, bool) or self.accelerate in (None, "auto")
        require(is_known, "train.accelerate", self.accelerate, "false, auto or true")
        self.trackers = list(dict.fromkeys(self.trackers))
        for tracker in self.trackers:
            require_choice("train.trackers", tracker, ("mlflow", "wandb"))
        has_end = self.max_steps is not None or self.max_epochs is not None
        require(has_end, "train.max_steps", "null", "set when train.max_epochs is not")


@dataclass(frozen=True)
class Given:
    """The settings that a run's commands have named, which later commands may leave out."""

    keys: list[str]
    groups: dict[str, str]  # such as {"exp": "tiny"}
    inherited: list[str] = field(default_factory=list)  # what this command left out, as key=value

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint stores of this, for the next command to inherit."""
        return {"keys": self.keys, "groups": self.groups}

    def announce(self) -> None:
        """Log the settings that this command has inherited from earlier ones."""
        if self.inherited:
            log.info(
                f"The run keeps what this command leaves out: {' '.join(self.inherited)}. "
                "To change a setting, or to go back to its default, name it."
            )


@dataclass
class RunConfig:
    """The settings of a run, with one section for each part of the library.

    Attributes:
        recipe: The recipe's name, from which default paths are made. The launcher sets it to the
            name of the recipe's folder.
        exp_dir: The folder of the run: its checkpoints, logs and results. The same `exp_dir` again
            resumes the run. Each `+exp=` preset has its own default, `exp/${recipe}/NAME`.
        seed (number): The seed of the initial weights, the data order, augmentation and dropout.
        device: `cpu`, `cuda` or `auto`. If there is an NVIDIA GPU that this torch cannot start,
            `auto` warns and takes the CPU, and `cuda` is refused. Both refuse a GPU for which torch
            has no kernels.
        precision: `fp32`; `bf16` or `fp16` for mixed precision (AMP); or `auto`, which is bf16 if
            every GPU has hardware for it, and else fp32. Under `auto` a resumed or restored run
            keeps its precision, and decoding uses bf16 only for a model that was trained in it. The
            run's `config.yaml` records the choice.
    """

    recipe: str = "recipe"
    exp_dir: str = "exp/${recipe}/default"
    seed: int = 42
    device: str = "auto"
    precision: str = "auto"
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

    # The launcher sets this. It has no annotation, since that would make it a setting.
    given = cast(Given | None, None)

    def __post_init__(self) -> None:
        require(bool(self.exp_dir), "exp_dir", "''", "a folder")
        require_choice("device", self.device, ("auto", "cpu", "cuda"))
        require_choice("precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        # Pruning must leave as many checkpoints as decoding is going to average.
        count = self.decode.average
        if count > 1 and self.decode.checkpoint == "last":
            self.checkpoint.keep_last = max(self.checkpoint.keep_last, count)
        if count > 1 and self.decode.checkpoint == "best":
            self.checkpoint.keep_best = max(self.checkpoint.keep_best, count)

    def check_installed(self, stage: str) -> None:
        """Refuse settings that need a package which is not installed.

        The launcher calls this before any work, with the `stage` "prepare", "train" or "decode".
        """
        if self.decode.method == "hlg":
            require_k2("decode.method=hlg", self.device)


def to_yaml(cfg: RunConfig) -> str:
    """Return `cfg` as the text of a config.yaml."""
    return yaml.safe_dump(asdict(cfg), sort_keys=False, allow_unicode=True)


def flatten(
    settings: dict[str, Any],
    prefix: str = "",
    whole: Collection[str] = ("optim.args", "schedule.args"),
) -> dict[str, Any]:
    """Return nested settings as one dict with dotted keys.

    Args:
        settings: The nested dicts.
        prefix: Put before each key.
        whole: The dotted keys of dicts that stay single values, as their keys may have any name.
    """
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        dotted = f"{prefix}{key}"
        if isinstance(value, dict) and dotted not in whole:
            flat |= flatten(value, f"{dotted}.", whole)
        else:
            flat[dotted] = value
    return flat


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """List as "key: a -> b" each setting that `old` and `new` both have, with other values."""
    old = flatten(old)
    new = flatten(new)
    return [f"{key}: {old[key]} -> {new[key]}" for key in new if old.get(key, new[key]) != new[key]]
