"""One training command, as a scheduler would run it, and what it leaves behind."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from asr_core.checkpoint.format import OPTIMIZER, Checkpoint
from asr_core.checkpoint.store import Store
from asr_core.records.journal import EVENTS, METRICS, read_records
from asr_core.records.status import read_status


class Process(Protocol):
    """As much of `subprocess.Popen` as a job needs."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...


class Job:
    """`python script *overrides` in an `exp_dir` of its own. Each start appends to `output`."""

    def __init__(
        self, script: Path, exp_dir: Path, overrides: Sequence[str] = (), output: Path | None = None
    ) -> None:
        self.script, self.exp_dir, self.overrides = script, exp_dir, list(overrides)
        self.output = output or exp_dir.with_name(f"{exp_dir.name}.txt")
        self.process: Process | None = None  # of the last start
        self._output_from = 0

    def arguments(self, *overrides: str) -> list[str]:
        """Python's. Of two values for one key the later counts, so the job's `exp_dir` is last."""
        ours = [f"exp_dir={self.exp_dir}", "train.log_utterances=true"]
        return [str(self.script), *self.overrides, *overrides, *ours]

    def start(self, *overrides: str) -> Process:
        """`overrides` are named at this start alone, but the run keeps its experiment's."""
        self.output.parent.mkdir(parents=True, exist_ok=True)
        self._output_from = self.output.stat().st_size if self.output.exists() else 0
        self.process = self.spawn(self.arguments(*overrides))
        return self.process

    def spawn(self, arguments: list[str]) -> Process:
        """Run Python in a session of its own, so that `kill` reaches all that it starts."""
        with self.output.open("ab") as file:
            return subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def kill(self) -> None:
        if self.process:
            kill(self.process)

    @property
    def last_output(self) -> str:
        """What the last start has printed."""
        return self.output.read_bytes()[self._output_from :].decode(errors="replace")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return list(read_records(self.exp_dir / METRICS))

    def column(self, key: str) -> list[Any]:
        return [line[key] for line in self.metrics]

    def events(self, name: str | None = None) -> list[dict[str, Any]]:
        records = read_records(self.exp_dir / EVENTS)
        return [each for each in records if name in (None, each.get("event"))]

    @property
    def status(self) -> dict[str, Any]:
        """Empty if there is none."""
        return read_status(self.exp_dir)

    @property
    def has_finished(self) -> bool:
        return self.status.get("status") == "finished"

    @property
    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        store = Store(self.exp_dir)
        return [store.path(step) for step in reversed(store.steps())]

    @property
    def tensor_files(self) -> list[str]:
        """Those of the newest checkpoint, such as "model" and "optimizer"."""
        return sorted(x.stem for last in self.checkpoints[-1:] for x in last.glob("*.safetensors"))

    def tensors(self, name: str = "model") -> dict[str, Tensor]:
        checkpoint, file = Checkpoint(self.checkpoints[-1]), f"{name}.safetensors"
        return dict(checkpoint.read_each(file, checkpoint.shapes(file)))

    def gradients(self) -> dict[int, list[Tensor]]:
        """By step, tensors that are linear in the reduced gradients.

        Adam's first moment is a weighted sum of them. Another optimizer may keep nothing such.
        """
        if not self.checkpoints:
            return {}
        checkpoint = Checkpoint(self.checkpoints[-1])
        keys = sorted(key for key in checkpoint.shapes(OPTIMIZER) if key.endswith("/exp_avg"))
        return {checkpoint.step: [tensor for _, tensor in checkpoint.read_each(OPTIMIZER, keys)]}


def wait_for(condition: Callable[[], object], process: Process, pause: float = 0.003) -> None:
    """Until it holds, or the process has ended."""
    while process.poll() is None and not condition():
        time.sleep(pause)


def kill(process: Process) -> None:
    """kill -9 for the whole job, also for what has outlived its first process."""
    if process.poll() is None:  # one that has just been forked may not have its session yet
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
