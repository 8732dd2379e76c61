"""The jobs of the tools here: a recipe's training in a folder of runs, and ending them all."""

import argparse
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from asr_core.drill import jobs
from asr_core.system.resources import RECIPES

_started: list[subprocess.Popen[bytes]] = []
_starting, _ended = threading.Lock(), threading.Event()


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dir", type=Path, required=True, help="a new folder for the runs")
    parser.add_argument("--recipe", default="librispeech")
    parser.add_argument("overrides", nargs="*", help="the corpus and the model, as for train.py")
    return parser


def start(command: list[str], output: Path, **options: Any) -> subprocess.Popen[bytes]:
    """Any command, in a session of its own, and within reach of `kill_all`."""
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
            jobs.kill(process)


class Job(jobs.Job):
    """The run `name` of the recipe that `make_parser`'s arguments describe."""

    def __init__(self, arguments: argparse.Namespace, name: str, *overrides: str) -> None:
        exp_dir, prepared = arguments.dir / name, f"data.prepared_dir={arguments.dir / 'prepared'}"
        exp_dir.mkdir(parents=True)
        script = RECIPES / arguments.recipe / "train.py"
        settings = [prepared, *arguments.overrides, *overrides]
        super().__init__(script, exp_dir, settings, exp_dir / "output.txt")

    def spawn(self, arguments: list[str]) -> jobs.Process:
        return start([sys.executable, *arguments], self.output)

    def run(self, *overrides: str) -> "Job":
        if self.start(*overrides).wait():
            sys.exit(f"The job has failed: see {self.output}")
        return self
