"""A job whose script runs under the drill's probes."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr_core.drill.jobs import Job
from asr_core.drill.notes import Notes
from asr_core.drill.orders import Orders

_CRASH = "Fatal Python error: "
_ENDINGS = "Refused: ", "Failed: ", "Stopped: ", _CRASH


class ProbedJob(Job):
    """`orders` are those of its next start."""

    def __init__(self, script: Path, exp_dir: Path, overrides: list[str], **orders: Any) -> None:
        super().__init__(script, exp_dir, overrides)
        self.orders, self.notes = Orders(str(exp_dir), os.getpid(), **orders), Notes(exp_dir)

    def arguments(self, *overrides: str) -> list[str]:
        probed = ["-m", "asr_core.drill.probed", self.orders.to_json()]
        return [*probed, str(self.script), *self.overrides, *overrides]

    def gradients(self) -> dict[int, list[Tensor]]:
        """Of each update, whatever the optimizer."""
        notes = self.notes.updates().items()
        return {step: [torch.tensor(x["gradient"], dtype=torch.float64)] for step, x in notes}

    @property
    def ending(self) -> str:
        """How the last start has ended, in its own words."""
        lines = self.last_output.strip().splitlines() or ["It has printed nothing."]
        first = max((n for n, line in enumerate(lines) if line.startswith(_ENDINGS)), default=-1)
        if lines[first].startswith(_CRASH):  # the innermost frames follow
            return "\n".join([lines[first], *[x for x in lines[first:] if 'File "' in x][:3]])
        return "\n".join(lines[first:])
