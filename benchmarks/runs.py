"""Whole training runs, measured from outside: their memory, their threads and their start-up."""

import argparse
import copy
import os
import re
import shutil
import statistics
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import soundfile

from asr_core.checkpoint import format as layout
from asr_core.data import Manifest
from asr_core.data.load.plan import Plan
from asr_core.drill.jobs import Job, Spawner, wait_for
from asr_core.system.resources import RECIPES
from asr_core.system.tables import format_table
from benchmarks.shared import Commands, process_tree, wait_for_peak_bytes
from benchmarks.synthetic import RATE, draw_durations

_MB = 1 << 20
_WARM_UP_UPDATES = 5
# Each setting has its environment and its overrides.
_THREAD_SETTINGS: dict[str, tuple[dict[str, str], list[str]]] = {
    "default": ({}, []),
    "one thread": ({}, ["distributed.threads=1"]),
    "passive": ({"OMP_WAIT_POLICY": "passive"}, []),
}
_SCALE_BATCH_SECONDS = 100
_SCALE_COLUMNS = ["utterances", "indexing (s)", "its peak (MB)", "first update (s)"]
_SCALE_COLUMNS += ["resume at 1 % (s)", "at 99 % (s)", "a worker's own (MB)"]


def memory(args: argparse.Namespace) -> None:
    """Sample a run's memory over time, and count the updates that ran out of it.

    The figure is the proportional set size of the process tree, so shared pages count once.
    """
    job = _make_job(args, "fresh")
    process = job.start()
    samples = []
    while process.poll() is None:
        time.sleep(1)
        with suppress(psutil.Error, OSError):
            step = (job.exp_dir / "metrics.jsonl").read_bytes().count(b"\n")
            size = sum(member.memory_full_info().pss for member in process_tree(process))
            samples.append((step, size / _MB))
    last = len(job.metrics)
    for tenth in range(10):
        first = last * tenth // 10
        end = last * (tenth + 1) // 10
        sizes = [size for step, size in samples if first < step < end]
        if sizes:
            median = statistics.median(sizes)
            print(f"updates {first}-{end}: a median of {median:.0f} MB, at most {max(sizes):.0f}")
    retried = np.count_nonzero(job.column("oom_retries")[20:])
    print(f"exit {process.wait()}; {retried} of the {last - 20} updates after the 20th retried")


def resume(args: argparse.Namespace) -> None:
    """Compare the peak memory of a resumed run with a fresh run's, and time the saves."""

    def peak_mb(job: Job, *overrides: str) -> float:
        return wait_for_peak_bytes(job.start(*overrides), job.output) / _MB

    job = _make_job(args, "fresh")
    fresh = peak_mb(job)
    stopped = _make_job(args, "resumed")
    peak_mb(stopped, f"train.max_steps={args.after}")
    resumed = peak_mb(stopped, f"train.max_steps={job.column('step')[-1]}")
    print(f"peak: fresh {fresh:.0f} MB, resumed {resumed:.0f} MB, ratio {resumed / fresh:.3f}")
    for how, pause in re.findall(r"(Saving|Saved) .* paused for (\S+) s", job.output.read_text()):
        print(f"a save {'in the background' if how == 'Saving' else 'in place'} stalls {pause} s")


def threads(args: argparse.Namespace) -> None:
    """Time training on a CPU with the default threads and with others, also on a busy machine."""
    speeds = defaultdict(list)
    timed = slice(_WARM_UP_UPDATES, args.updates)
    with closing(Spawner()) as spawner:
        for _ in range(args.busy):
            spawner.start([sys.executable, "-c", "while True: pass"], Path(os.devnull))
        for turn in range(args.rounds):
            for number, (name, (environment, overrides)) in enumerate(_THREAD_SETTINGS.items()):
                for variable in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "OMP_NUM_THREADS"):
                    os.environ.pop(variable, None)
                os.environ.update(environment)
                job = _make_job(args, f"{turn}-{number}", "device=cpu", *overrides)
                job.run_and_kill(args.updates, poll_seconds=1.0)
                audio_seconds = sum(job.column("audio_seconds")[timed])
                speeds[name].append(audio_seconds / sum(job.column("wall_seconds")[timed]))
    for name, each in speeds.items():
        spread = f"{min(each):.1f} to {max(each):.1f}"
        print(f"{name}: {statistics.median(each):.1f} audio s/s ({spread})")


def scale(args: argparse.Namespace) -> None:
    """Time indexing, starting and resuming on synthetic manifests of any size.

    The utterances are segments of one noise file, with LibriSpeech's spread of durations.
    """
    rows = []
    for count in args.counts:
        folder = args.dir.absolute() / str(count)
        folder.mkdir(parents=True)
        rows.append([f"{count:,}", *(f"{x:.1f}" for x in _measure_scale(folder, count))])
        shutil.rmtree(folder)
        print(format_table(_SCALE_COLUMNS, rows), flush=True)


def _measure_scale(folder: Path, count: int) -> list[float]:
    soundfile.write(folder / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 20 * RATE), RATE)
    _write_manifest(folder / "train.json", count)
    _write_manifest(folder / "dev.json", 5)
    overrides = [f"data.{name}=[{folder / name}.json]" for name in ("train", "dev")]
    overrides += [f"train.batch_seconds={_SCALE_BATCH_SECONDS}", "data.num_workers=2"]
    overrides += [f"data.prepared_dir={folder / 'prepared'}"]

    started = time.perf_counter()
    indexing = Job(RECIPES / "custom" / "prepare.py", folder / "indexing", overrides)
    peak = wait_for_peak_bytes(indexing.start(), indexing.output)
    figures = [time.perf_counter() - started, peak / _MB]

    script = RECIPES / "custom" / "train.py"
    saves = ["checkpoint.every_steps=1", "checkpoint.keep_last=99"]
    first = Job(script, folder / "first", [*overrides, *saves])
    seconds, worker_mb = _time_to_step(first, 1)
    figures.append(seconds)

    (listing,) = folder.glob("prepared/train-*/cuts.jsonl")
    manifest = Manifest(listing.parent)
    plan = Plan(manifest, seed=42, batch_seconds=_SCALE_BATCH_SECONDS, speeds=[0.9, 1.0, 1.1])
    saved = layout.Checkpoint(first.checkpoints[0])
    for percent in (1, 99):
        job = Job(script, folder / f"at-{percent}", overrides)
        _copy_checkpoint(saved, job, plan.updates_in(0) * percent // 100)
        figures.append(_time_to_step(job, saved.step + 1)[0])
    return [*figures, worker_mb]


def _write_manifest(path: Path, count: int) -> None:
    words = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]
    with path.open("w") as file:
        for number, seconds in enumerate(draw_durations(count)):
            text = " ".join(words[int(digit)] for digit in str(number))
            entry = f'"id": "u{number}", "offset": 0, "duration": {seconds:.2f}, "text": "{text}"'
            file.write(f'{{"audio_filepath": "noise.wav", {entry}}}\n')


def _time_to_step(job: Job, step: int) -> tuple[float, float]:
    """Return the seconds from the command to `step`, and a loader worker's private MB."""
    started = time.perf_counter()
    process = job.start()
    wait_for(lambda: step in job.column("step"), process, 0.05)
    seconds = time.perf_counter() - started
    if process.poll() is not None:
        sys.exit(f"The job has ended: see {job.output}")
    private = max(worker.memory_full_info().uss for worker in process_tree(process)[1:])
    wait_for(lambda: job.checkpoints, process)
    job.kill()
    return seconds, private / _MB


def _copy_checkpoint(saved: layout.Checkpoint, job: Job, update: int) -> None:
    """Give `job` a copy of the checkpoint whose position in the epoch is `update`."""
    model = dict(saved.read_each(layout.MODEL, saved.shapes(layout.MODEL)))
    optimizer = dict(saved.read_each(layout.OPTIMIZER, saved.shapes(layout.OPTIMIZER)))
    state = copy.deepcopy(saved.state)
    state["progress"]["update"] = update
    contents = layout.Contents(model, optimizer, state, saved.attachments)
    (job.exp_dir / "checkpoints").mkdir(parents=True)
    layout.write_checkpoint(job.exp_dir / "checkpoints" / saved.folder.name, contents)


def _make_job(args: argparse.Namespace, name: str, *overrides: str) -> Job:
    (args.dir / name).mkdir(parents=True)  # An earlier run in this folder would be resumed.
    settings = [f"data.prepared_dir={args.dir / 'prepared'}", *args.overrides, *overrides]
    return Job(RECIPES / args.recipe / "train.py", args.dir / name, settings)


def main() -> None:
    """Run the subcommand that the command line names."""
    commands = Commands("benchmarks.runs", __doc__)
    parsers = {function: commands.add(function) for function in (memory, resume, threads)}
    for parser in parsers.values():
        parser.add_argument("--dir", type=Path, required=True, help="a new folder for the runs")
        parser.add_argument("--recipe", default="librispeech")
        parser.add_argument("overrides", nargs="*", help="the corpus and model, as for train.py")
    parsers[resume].add_argument("--after", type=int, required=True, metavar="STEP")
    add = parsers[threads].add_argument
    add("--busy", type=int, default=0, help="processes that only burn a core")
    add("--updates", type=int, default=105)
    add("--rounds", type=int, default=3, help="the settings take turns")
    add = commands.add(scale).add_argument
    add("--dir", type=Path, required=True, help="a new folder; 7 GB for ten million")
    add("counts", type=int, nargs="*", default=[100_000, 1_000_000, 10_000_000])
    commands.run()


if __name__ == "__main__":
    main()
