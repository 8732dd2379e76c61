"""Sending a run to Weights & Biases, or with WANDB_MODE=offline to its folder."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asr_core.records.trackers.destination import keep_destination
from asr_core.records.trackers.feed import Step
from asr_core.records.trackers.identity import Identity

_DESTINATION = ("WANDB_BASE_URL", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_MODE")
# What W&B would collect by itself is about the sender, and not about the training.
_NOT_COLLECTED: dict[str, Any] = {"console": "off", "disable_git": True, "x_disable_meta": True}


class WandbRun:
    """The run of this `identity` in W&B, which is made if it is not there."""

    def __init__(self, identity: Identity) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        keep_destination(identity.folder / "wandb.json", _DESTINATION)
        import wandb

        self._run = wandb.init(
            id=identity.id,
            name=os.environ.get("WANDB_NAME") or identity.name,
            project=os.environ.get("WANDB_PROJECT") or identity.settings["recipe"],
            dir=os.environ.get("WANDB_DIR") or identity.exp_dir,
            resume="allow",
            settings=wandb.Settings(quiet=True, **_NOT_COLLECTED),
        )
        folder = Path(self._run.dir).parent
        if self._run.offline:  # W&B cannot resume such a run, so each start writes it all again.
            for earlier in set(folder.parent.glob(f"offline-run-*-{identity.id}")) - {folder}:
                shutil.rmtree(earlier)
        self._run.config.update(identity.settings, allow_val_change=True)
        self.last_step = max(0, self._run.step - 1)
        self.place = str(folder) if self._run.offline else self._run.url

    def send(self, steps: Sequence[Step]) -> None:
        """Hand the `steps` to W&B's own process, which keeps them through an outage."""
        for step in steps:
            self._run.log(step.points, step=step.number, commit=True)

    def end(self, outcome: str) -> None:
        """Record the `outcome` of this start, which is a status of status.json."""
        if outcome == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if outcome == "finished" else 1)
