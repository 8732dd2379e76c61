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
    """When to save checkpoints, how many to keep, and what to restore or reset.

    A restore, a reset or an accepted change happens once, so the same command afterwards only
    resumes.

    Attributes:
        every_steps (updates): The interval between checkpoints. The last step, a stop, and a dev
            score among the best are always saved.
        every_minutes (minutes): The same interval by the clock. Either or both may be set.
        keep_last (checkpoints): How many of the newest to keep. Others are deleted once a new one
            is complete, and any files that you have added to them move to `step-....kept`.
        keep_best (checkpoints): How many of the best by `train.best_by` to keep as well.
        background: Whether to write from a copy in memory while training goes on. The copy is made
            only if the machine and its control group have three times its size free, and never
            under a memory cap on a CPU. Otherwise training waits for the write.
        restore_file: A checkpoint, a run or a fairseq file to go on from, at its step and with its
            optimizer state. A run stands for its newest checkpoint.
        finetune_from_model: A checkpoint, a run, a fairseq file or any `.pt` or `.safetensors`
            state dict whose weights start a new run at step 0. It takes the trained weights, not
            their moving average.
        partial_weights: Load only the tensors that fit by name and shape, after a change of the
            model's size or of the tokenizer. The others start fresh, as do those that depend on a
            changed vocabulary.
        new_vocabulary: With `checkpoint.finetune_from_model`, learn a tokenizer from the new text.
            The layers that depend on it start fresh.
        reset_optimizer: Drop the optimizer's moments and counters, Madam's target RMS, the loss
            scale, the moving average and the recipe's own state.
        reset_lr_scheduler: Set the schedule's step and epoch to 0, so that the learning rate warms
            up again. The run's step stays.
        reset_dataloader: Start the data again at epoch 0, from which `train.max_epochs` then
            counts. A change of the corpus, `seed`, `data.weights`, `data.speeds`, `data.augment` or
            `train.batch_seconds` needs this.
        reset_meters: Forget the totals and the best scores so far. Earlier best checkpoints are
            then pruned like any other.
        accept_model_change: Go on, or decode, although a setting or an edit of `model.py` makes the
            same weights compute something else. Checkpoints from before the change are not averaged
            with later ones.
    """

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
