"""Indexing, starting and resuming on synthetic manifests of any size.

The utterances are segments of one noise file, with LibriSpeech's spread of durations.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import soundfile

from asr_core.checkpoint import format as layout
from asr_core.data.load.plan import Plan
from asr_core.data.manifest import Manifest
from asr_core.drill.jobs import wait_for
from asr_core.system.resources import RECIPES
from asr_core.system.tables import format_table

from jobs import Job
from made_up import realistic_seconds

_BATCH_SECONDS = 100
_COLUMNS = ["utterances", "indexing (s)", "its peak (MB)", "first update (s)", "resume at 1 % (s)"]
_COLUMNS += ["at 99 % (s)", "plan (bytes each)", "a worker's own (MB)"]


def write_manifest(path: Path, count: int) -> None:
    words = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]
    with path.open("w") as file:
        for number, seconds in enumerate(realistic_seconds(count)):
            text = " ".join(words[int(digit)] for digit in str(number))
            entry = f'"id": "u{number}", "offset": 0, "duration": {seconds:.2f}, "text": "{text}"'
            file.write(f'{{"audio_filepath": "noise.wav", {entry}}}\n')


def index(folder: Path, overrides: list[str]) -> tuple[float, float]:
    """Seconds and peak resident MB of the whole preparation, with the tokenizer."""
    command = [sys.executable, str(RECIPES / "custom/prepare.py"), *overrides]
    started = time.perf_counter()
    process = subprocess.Popen([*command, f"data.prepared_dir={folder / 'prepared'}"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The preparation has failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def start(job: Job, step: int) -> tuple[float, float]:
    """Seconds from the command to that step; and the most that a worker does not share, in MB."""
    started, process = time.perf_counter(), job.start()
    wait_for(lambda: step in job.column("step"), process, 0.05)
    seconds = time.perf_counter() - started
    if process.poll() is not None:
        sys.exit(f"The job has ended: see {job.output}")
    own = max(each.memory_full_info().uss for each in psutil.Process(process.pid).children())
    wait_for(lambda: any(job.exp_dir.glob("checkpoints/step-*")), process)
    job.kill()
    return seconds, own / 2**20


def move_to(job: Job, source: Path, update: int) -> int:
    """Give the job a copy of a checkpoint with another data position; return its step."""
    saved = layout.Checkpoint(source)
    tensors = [
        {k: saved.read(x, k) for k in saved.shapes(x)} for x in (layout.MODEL, layout.OPTIMIZER)
    ]
    state = json.loads(json.dumps(saved.state))
    state["progress"]["update"] = update
    contents = layout.Contents(tensors[0], tensors[1], state, saved.attachments)
    layout.write_checkpoint(job.exp_dir / "checkpoints" / source.name, contents)
    return saved.step


def plan_size(manifest: Manifest) -> tuple[float, int]:
    """Peak bytes for each utterance, while the next epoch is drawn beside this; and its updates."""
    tracemalloc.start()
    plan = Plan(manifest, seed=42, batch_seconds=_BATCH_SECONDS, speeds=[0.9, 1.0, 1.1])
    updates, _ = plan.updates_in(0), plan.updates_in(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / len(manifest), updates


def measure(folder: Path, count: int) -> list[str]:
    folder.mkdir(parents=True)
    soundfile.write(folder / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 320_000), 16_000)
    write_manifest(folder / "train.json", count)
    write_manifest(folder / "dev.json", 5)
    overrides = [f"data.{name}=[{folder / name}.json]" for name in ("train", "dev")]
    overrides += [f"train.batch_seconds={_BATCH_SECONDS}", "data.num_workers=2"]
    figures = list(index(folder, overrides))
    (listing,) = folder.glob("prepared/train-*/cuts.jsonl")
    size, updates = plan_size(Manifest(listing.parent))
    arguments = argparse.Namespace(dir=folder, recipe="custom", overrides=overrides)
    first = Job(arguments, "first", "checkpoint.every_steps=1", "checkpoint.keep_last=99")
    seconds, own = start(first, 1)
    figures.append(seconds)
    for percent in (1, 99):
        job = Job(arguments, f"at-{percent}")
        step = move_to(job, min(first.exp_dir.glob("checkpoints/step-*")), updates * percent // 100)
        figures.append(start(job, step + 1)[0])
    shutil.rmtree(folder)
    return [f"{count:,}", *(f"{figure:.1f}" for figure in (*figures, size, own))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--dir", type=Path, required=True, help="a new folder; 7 GB for ten million"
    )
    parser.add_argument("counts", type=int, nargs="*", default=[100_000, 1_000_000, 10_000_000])
    given = parser.parse_args()
    rows = []
    for count in given.counts:
        rows.append(measure(given.dir.absolute() / str(count), count))
        print(format_table(_COLUMNS, rows), flush=True)


if __name__ == "__main__":
    main()
