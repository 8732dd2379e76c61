"""Running a training command as a scheduler would, and reading what it leaves behind.

The drill, the fault campaign, the GPU check and the benchmarks all run their jobs with this.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import psutil
from torch import Tensor

from asr_core.checkpoint.format import OPTIMIZER, Checkpoint
from asr_core.checkpoint.store import Store
from asr_core.records.journal import EVENTS, METRICS, read_records
from asr_core.records.status import read_status


class Process(Protocol):
    """The part of `subprocess.Popen` that a job needs."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...


class Spawner:
    """A starter of processes that can kill all that it has started. It is thread-safe."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self, command: list[str], output: Path, **options: Any) -> subprocess.Popen[bytes]:
        """Start `command` in a session of its own, so that `kill` reaches its descendants.

        Both streams are appended to `output`, unless `options` for `Popen` say otherwise.
        """
        with self._lock, output.open("ab") as file:
            if self._is_closed:
                sys.exit("It is too late to start a job.")
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, **options}
            process = subprocess.Popen(command, start_new_session=True, **options)
            self._processes.append(process)
            return process

    def close(self) -> None:
        """Kill the processes that are still running, and refuse to start any more."""
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            if process.poll() is None:
                kill(process)


class Job:
    """A training command that can be started, killed and started again, and its results.

    Args:
        script: The recipe's `train.py`.
        exp_dir: The run's folder, which takes precedence over any in `overrides`.
        overrides: The Hydra overrides of every start.
        output: The file that each start appends its output to. By default it is beside `exp_dir`.
        spawner: Starts the process. Jobs that share one can be killed together.
    """

    def __init__(
        self,
        script: Path,
        exp_dir: Path,
        overrides: Sequence[str] = (),
        output: Path | None = None,
        spawner: Spawner | None = None,
    ) -> None:
        self.script = script
        self.exp_dir = exp_dir
        self.overrides = list(overrides)
        self.output = output or exp_dir.with_name(f"{exp_dir.name}.txt")
        self.process: Process | None = None  # of the last start
        self._spawner = spawner or Spawner()
        self._output_offset = 0

    def arguments(self, *overrides: str) -> list[str]:
        """Return the interpreter's arguments for a start with these extra `overrides`."""
        # Hydra takes the last value of a key, so the job's own settings come last.
        fixed = [f"exp_dir={self.exp_dir}", "train.log_utterances=true"]
        return [str(self.script), *self.overrides, *overrides, *fixed]

    def start(self, *overrides: str) -> Process:
        """Start the command, with extra `overrides` that later starts do not repeat.

        As always, the run itself remembers those that are settings of the experiment.
        """
        self.output.parent.mkdir(parents=True, exist_ok=True)
        self._output_offset = self.output.stat().st_size if self.output.exists() else 0
        self.process = self.spawn(self.arguments(*overrides))
        return self.process

    def spawn(self, arguments: list[str]) -> Process:
        """Start Python with `arguments`, in a session of its own."""
        return self._spawner.start([sys.executable, *arguments], self.output)

    def run(self, *overrides: str, on_wait: Callable[[], object] = lambda: None) -> int:
        """Run the command with extra `overrides` to its end, and return its exit code.

        `on_wait` is called twice a second meanwhile. No process is left behind, even on an error.
        """
        try:
            process = self.start(*overrides)
            while True:
                try:
                    return process.wait(timeout=0.5)
                except subprocess.TimeoutExpired:
                    on_wait()
        finally:
            self.kill()

    def run_and_kill(self, num_updates: int, poll_seconds: float = 0.003) -> None:
        """Start the command, and kill it after `num_updates`, checking every `poll_seconds`."""
        try:
            wait_for(lambda: len(self.metrics) >= num_updates, self.start(), poll_seconds)
        finally:
            self.kill()

    def kill(self) -> None:
        """Send SIGKILL to all processes of the last start, and wait for the first of them."""
        if self.process:
            kill(self.process)

    @property
    def last_output(self) -> str:
        """The text that the last start has printed."""
        return self.output.read_bytes()[self._output_offset :].decode(errors="replace")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, one for each update."""
        return list(read_records(self.exp_dir / METRICS))

    def column(self, key: str) -> list[Any]:
        """Return the metric `key` of each update."""
        return [line[key] for line in self.metrics]

    def by_step(self, key: str) -> dict[int, Any]:
        """Return the metric `key` of each update, by its step."""
        return {line["step"]: line[key] for line in self.metrics}

    def events(self, name: str | None = None) -> list[dict[str, Any]]:
        """Return the run's events, or only those called `name`."""
        records = read_records(self.exp_dir / EVENTS)
        return [each for each in records if name in (None, each.get("event"))]

    @property
    def status(self) -> dict[str, Any]:
        """The contents of `status.json`, or an empty dict if there is none."""
        return read_status(self.exp_dir)

    @property
    def has_finished(self) -> bool:
        """True if the run's status is "finished"."""
        return self.status.get("status") == "finished"

    @property
    def checkpoints(self) -> list[Path]:
        """The folders of the run's checkpoints, oldest first."""
        store = Store(self.exp_dir)
        return [store.path(step) for step in reversed(store.steps())]

    @property
    def tensor_files(self) -> list[str]:
        """The stems of the newest checkpoint's tensor files, such as "model" and "optimizer"."""
        if not self.checkpoints:
            return []
        return sorted(path.stem for path in self.checkpoints[-1].glob("*.safetensors"))

    def tensors(self, name: str = "model") -> dict[str, Tensor]:
        """Read the tensor file `name` of the newest checkpoint."""
        checkpoint = Checkpoint(self.checkpoints[-1])
        file = f"{name}.safetensors"
        return dict(checkpoint.read_each(file, checkpoint.shapes(file)))

    def gradients(self) -> dict[int, list[Tensor]]:
        """Return, by step, tensors that are linear in the reduced gradients.

        These are Adam's first moments in the newest checkpoint, which are a weighted sum of the
        gradients. Another optimizer may store nothing of the kind.
        """
        if not self.checkpoints:
            return {}
        checkpoint = Checkpoint(self.checkpoints[-1])
        keys = sorted(key for key in checkpoint.shapes(OPTIMIZER) if key.endswith("/exp_avg"))
        return {checkpoint.step: [tensor for _, tensor in checkpoint.read_each(OPTIMIZER, keys)]}


def wait_for(
    condition: Callable[[], object], process: Process, poll_seconds: float = 0.003
) -> None:
    """Check `condition` every `poll_seconds` until it is true or `process` has ended."""
    while process.poll() is None and not condition():
        time.sleep(poll_seconds)


def find_ranks(launcher: Process) -> list[psutil.Process]:
    """Return the processes that `launcher` has started for `distributed.nproc`, by rank."""
    children = psutil.Process(launcher.pid).children()
    ranks = [child for child in children if "spawn_main" in str(child.cmdline())]
    return sorted(ranks, key=lambda rank: (rank.create_time(), rank.pid))


def kill(process: Process) -> None:
    """Send SIGKILL to `process` and its process group, whose members may have outlived it."""
    if process.poll() is None:  # A process that has just forked may not have its session yet.
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def limit_memory(pid: int, limit_bytes: int) -> Callable[[], object]:
    """Cap the data segment of process `pid` at `limit_bytes`. Return a function that undoes it."""
    previous = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, (limit_bytes, previous[1]))
    return partial(resource.prlimit, pid, resource.RLIMIT_DATA, previous)
