"""Run the `train.py` in ASR_CHECKED_RECIPE, and once kill rank 0 inside a gradient's reduction.

The file ASR_DEATH_MARKER is made at the death, which comes in the update ASR_DEATH_STEP.
"""

import importlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from asr_core.drill.patching import before
from asr_core.launcher import launch
from asr_core.trainer import Trainer

_updates: list[object] = []


def die_if_due(tensor: Any, *_: object) -> None:
    """Kill rank 0 if it is about to reduce the gradient `tensor` of the fatal update."""
    marker = Path(os.environ["ASR_DEATH_MARKER"])
    is_due = len(_updates) == int(os.environ["ASR_DEATH_STEP"]) and tensor.is_floating_point()
    if is_due and os.environ["RANK"] == "0" and not marker.exists():
        marker.touch()
        time.sleep(1)  # By then the other rank's kernel is waiting for this one.
        os.kill(os.getpid(), signal.SIGKILL)


sys.path.insert(0, os.environ["ASR_CHECKED_RECIPE"])
recipe = importlib.import_module("train")
before(Trainer, "step", lambda trainer, update: _updates.append(update))
before(dist, "all_reduce", die_if_due)

if __name__ == "__main__":
    launch(recipe.train, recipe.Config)
