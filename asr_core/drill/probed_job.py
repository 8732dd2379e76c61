"""A job whose script runs under the drill's probes."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr_core.drill.jobs import Job
from asr_core.drill.options import ProbeOptions
from asr_core.drill.probe_log import ProbeLog

_CRASH = "Fatal Python error: "
_ENDINGS = "Refused: ", "Failed: ", "Stopped: ", _CRASH


class ProbedJob(Job):
    """A job under the probes. Its `options` apply to the next start, and `log` has the records."""

    def __init__(self, script: Path, exp_dir: Path, overrides: list[str], **options: Any) -> None:
        super().__init__(script, exp_dir, overrides)
        self.options = ProbeOptions(str(exp_dir), os.getpid(), **options)
        self.log = ProbeLog(exp_dir)

    def arguments(self, *overrides: str) -> list[str]:
        probed = ["-m", "asr_core.drill.probed", self.options.to_json()]
        return [*probed, str(self.script), *self.overrides, *overrides]

    def gradients(self) -> dict[int, list[Tensor]]:
        """Return a sketch of each update's reduced gradient, by step, for any optimizer."""
        return {
            step: [torch.tensor(record["gradient"], dtype=torch.float64)]
            for step, record in self.log.updates().items()
        }

    @property
    def last_message(self) -> str:
        """The message with which the last start has ended, or else its last line of output."""
        lines = self.last_output.strip().splitlines() or ["It has printed nothing."]
        first = max((n for n, line in enumerate(lines) if line.startswith(_ENDINGS)), default=-1)
        if lines[first].startswith(_CRASH):  # The innermost frames come first.
            frames = [line for line in lines[first:] if 'File "' in line]
            return "\n".join([lines[first], *frames[:3]])
        return "\n".join(lines[first:])
