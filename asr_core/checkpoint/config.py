"""The `checkpoint` settings."""

from dataclasses import dataclass

from asr_core.errors import Refused, require_not_negative, require_positive

RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_dataloader", "reset_meters")
# These settings apply to a single start, so later commands do not inherit them.
REQUESTS = (
    "restore_file",
    "finetune_from_model",
    "partial_weights",
    "new_vocabulary",
    "accept_model_change",
    *RESETS,
)


@dataclass
class CheckpointConfig:
    """When to save checkpoints, how many to keep, and what to restore or reset."""

    every_steps: int | None = None
    every_minutes: float | None = 15.0
    keep_last: int = 3
    keep_best: int = 1
    background: bool = True
    restore_file: str | None = None
    finetune_from_model: str | None = None
    partial_weights: bool = False
    new_vocabulary: bool = False
    reset_optimizer: bool = False
    reset_lr_scheduler: bool = False
    reset_dataloader: bool = False
    reset_meters: bool = False
    accept_model_change: bool = False

    def __post_init__(self) -> None:
        require_positive("checkpoint", self, "every_steps", "every_minutes", "keep_last")
        require_not_negative("checkpoint", self, "keep_best")
        if self.restore_file and self.finetune_from_model:
            raise Refused(
                "checkpoint.restore_file and checkpoint.finetune_from_model are both set. Keep the "
                "first to go on with a run, or the second to start a new one from its weights."
            )
        if self.new_vocabulary and not self.finetune_from_model:
            raise Refused(
                "checkpoint.new_vocabulary has no effect without checkpoint.finetune_from_model."
            )

    @property
    def resets(self) -> list[str]:
        """The names of the `reset_` flags that are set."""
        return [name for name in RESETS if getattr(self, name)]
