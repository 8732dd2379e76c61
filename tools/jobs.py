"""A training command, and what it leaves behind. The drills share this."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from asr_core.resources import RECIPES
from asr_core.trainer.records import read_records


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dir", type=Path, required=True, help="a new folder for the runs")
    parser.add_argument("--recipe", default="librispeech")
    parser.add_argument("overrides", nargs="*", help="the corpus and the model, as for train.py")
    return parser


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
        with self.output.open("ab") as output:
            command = [*self._command, *overrides]
            return subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)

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
        return str(json.loads((self.exp_dir / "status.json").read_text())["message"])

    def tensors(self, name: str) -> dict[str, Tensor]:
        return load_file(max(self.exp_dir.glob("checkpoints/step-*")) / f"{name}.safetensors")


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


def realistic_seconds(count: int) -> np.ndarray:
    """Durations like LibriSpeech's: most near 14.5 s, and the rest spread from 2 s up."""
    random = np.random.default_rng(0)
    common, spread = random.normal(14.5, 1.2, count), random.uniform(2, 13, count)
    return np.where(random.random(count) < 0.7, common, spread).clip(2, 20)
