"""Sending a run to Weights & Biases, or with WANDB_MODE=offline to its folder."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from asr_core.records.trackers.feed import Step
from asr_core.records.trackers.identity import Identity
from asr_core.storage import files

_REMEMBERED = ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_MODE")


class WandbRun:
    """The run of this `identity` in W&B, which is made if it is not there."""

    def __init__(self, identity: Identity) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        _remember_destination(identity)
        import wandb

        self._run = wandb.init(
            id=identity.id,
            name=os.environ.get("WANDB_NAME") or identity.name,
            project=os.environ.get("WANDB_PROJECT") or identity.settings["recipe"],
            dir=os.environ.get("WANDB_DIR") or identity.exp_dir,
            resume="allow",
            # What W&B would collect by itself is about this process, and not about the training.
            settings=wandb.Settings(console="off", disable_git=True, x_disable_meta=True),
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


def _remember_destination(identity: Identity) -> None:
    """Keep the run where it is, and offline if it was, when a start leaves a variable out."""
    memo = identity.folder / "wandb.json"
    earlier = files.read_json_or(memo, {})
    for name in earlier.keys() & set(_REMEMBERED):
        os.environ.setdefault(name, earlier[name])
    with suppress(OSError):
        files.write_json(memo, {x: os.environ[x] for x in _REMEMBERED if x in os.environ})
