"""A training command, and what it leaves behind. The drills share this."""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from asr_core.records.journal import read_records
from asr_core.records.status import read_status
from asr_core.resources import RECIPES

_started: list[subprocess.Popen[bytes]] = []
_starting, _ended = threading.Lock(), threading.Event()


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dir", type=Path, required=True, help="a new folder for the runs")
    parser.add_argument("--recipe", default="librispeech")
    parser.add_argument("overrides", nargs="*", help="the corpus and the model, as for train.py")
    return parser


def start(command: list[str], output: Path, **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that `kill` reaches all that it starts."""
    with _starting, output.open("ab") as file:
        if _ended.is_set():
            sys.exit("It is too late to start a job.")
        options.setdefault("stdout", file)
        _started.append(subprocess.Popen(command, stderr=file, start_new_session=True, **options))
        return _started[-1]


def kill_all() -> None:
    """End what has been started here, and let no thread start anything more."""
    with _starting:
        _ended.set()
    for process in _started:
        if process.poll() is None:
            kill(process)


class Job:
    def __init__(self, arguments: argparse.Namespace, name: str, *overrides: str) -> None:
        self.exp_dir = arguments.dir / name
        self.exp_dir.mkdir(parents=True)
        self.output = self.exp_dir / "output.txt"
        self._command = [
            sys.executable,
            str(RECIPES / arguments.recipe / "train.py"),
            f"data.prepared_dir={arguments.dir / 'prepared'}",
            f"exp_dir={self.exp_dir}",
            "train.log_utterances=true",
            *arguments.overrides,
            *overrides,
        ]

    def start(self, *overrides: str) -> subprocess.Popen[bytes]:
        return start([*self._command, *overrides], self.output)

    def run(self, *overrides: str) -> "Job":
        if self.start(*overrides).wait():
            sys.exit(f"The job has failed: see {self.output}")
        return self

    def column(self, key: str) -> list[Any]:
        return [line[key] for line in read_records(self.exp_dir / "metrics.jsonl")]

    def events(self, name: str) -> list[dict[str, Any]]:
        return [e for e in read_records(self.exp_dir / "events.jsonl") if e["event"] == name]

    @property
    def message(self) -> str:
        return str(read_status(self.exp_dir)["message"])

    @property
    def has_finished(self) -> bool:
        return read_status(self.exp_dir).get("status") == "finished"

    def tensors(self, name: str) -> dict[str, Tensor]:
        return load_file(max(self.exp_dir.glob("checkpoints/step-*")) / f"{name}.safetensors")

    def loss_gap(self, reference: "Job") -> float:
        """The largest relative one, over the updates that this job has made."""
        losses = zip(self.column("loss"), reference.column("loss"), strict=False)
        return float(max(abs(ours / theirs - 1) for ours, theirs in losses))

    def gradient_gap(self, reference: "Job") -> float:
        """Adam's first moment is a weighted sum of the reduced gradients."""
        ours, theirs = self.tensors("optimizer"), reference.tensors("optimizer")
        keys = [key for key in theirs if key.endswith("/exp_avg")]
        gap = sum(float((ours[key] - theirs[key]).square().sum()) for key in keys)
        return float((gap / sum(float(theirs[key].square().sum()) for key in keys)) ** 0.5)

    def compare(self, reference: "Job", most: float = 1e-4) -> tuple[bool, str]:
        """Without dropout: whether this is the same run, however it was split, with the figures."""
        loss_gap, gap = self.loss_gap(reference), self.gradient_gap(reference)
        same = self.column("utterances") == reference.column("utterances")
        same = same and max(loss_gap, gap) < most
        retries = sum(self.column("oom_retries"))
        figures = f"{retries} retries, losses within {loss_gap:.0e}, gradients within {gap:.0e}"
        return same, f"{'the same run' if same else 'DIFFERENT'}: {figures}"


def wait_for(
    condition: Callable[[], object], process: subprocess.Popen[bytes], pause: float = 0.003
) -> None:
    while process.poll() is None and not condition():
        time.sleep(pause)


def kill(process: subprocess.Popen[bytes]) -> None:
    """kill -9 for the whole job, as a scheduler does it."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
