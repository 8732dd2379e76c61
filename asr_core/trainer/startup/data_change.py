"""Resuming a run whose data are no longer exactly those that it has been trained on."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from asr_core.config import RunConfig
from asr_core.data import upgrade
from asr_core.data.prepare.preparation import TrainingData
from asr_core.trainer.startup.origin import Origin
from asr_core.trainer.state import Meters, Progress, RunState


@dataclass(frozen=True)
class DataChange:
    """The ways in which the data differ from those of the checkpoint. By default, none."""

    train: str | None = None  # an example of how the training set has been corrected
    dev: str | None = None  # why the scores so far cannot be compared with those to come
    rate: str | None = None  # the error rate that takes the place of WER
    is_idle: bool = False  # the run has finished, and this start leaves it as it is

    @property
    def invalidates_scores(self) -> bool:
        """True if the best scores so far cannot be compared with those to come."""
        return bool(self.dev or self.rate) and not self.is_idle

    def apply(self, state: RunState) -> list[dict[str, Any]]:
        """Adjust the restored `state`, and return the one event that says so, if any."""
        if self.is_idle or not (self.train or self.invalidates_scores):
            return []
        sentences = []
        if self.train:
            state.progress.update = 0
            sentences.append(
                f"The training data are now read otherwise than when this run began: {self.train}. "
                "It keeps its weights, optimizer, schedule, step and tokenizer, and takes the "
                "corrected data from the start of its epoch."
            )
        if self.dev:
            sentences.append(f"The dev set is not the one that has been scored so far: {self.dev}.")
        if self.rate:
            sentences.append(f"Checkpoints are now ranked by {self.rate}, not by WER.")
        if self.invalidates_scores:
            meters = state.meters
            state.meters = Meters(state.progress.step, meters.audio_seconds, meters.wall_seconds)
            state.dev = None
            sentences.append("The best checkpoint is chosen among those from here on.")
        return [{"event": "data_changed", "message": " ".join(sentences)}]


def find_data_change(
    cfg: RunConfig, origin: Origin, data: TrainingData, dev_set: str
) -> DataChange:
    """Compare the data of this start with those of the checkpoint that it continues.

    Args:
        cfg: The run's settings.
        origin: What the start begins with. Its resets make some changes irrelevant.
        data: The data as they are read today.
        dev_set: The fingerprint of the dev set that the run is to remember.
    """
    checkpoint = origin.continued
    if checkpoint is None:
        return DataChange()
    found = upgrade.find_corrections(checkpoint, Path(cfg.exp_dir), asdict(cfg), data)
    dev = found.dev
    if checkpoint.state.get("dev_set") not in (None, dev_set):
        dev = "its ids, lengths or texts differ"
    keeps_position = "reset_dataloader" not in origin.resets
    keeps_scores = "reset_meters" not in origin.resets
    progress = Progress(**checkpoint.state["progress"])
    is_finished = progress.is_finished(cfg.train) and not progress.validation_due
    return DataChange(
        found.train if keeps_position else None,
        dev if keeps_scores else None,
        found.rate if keeps_scores else None,
        is_idle=is_finished and origin.kind == "resume" and not origin.resets,
    )
