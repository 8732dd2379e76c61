"""The parts of `gpu_check.sh`. Each starts real jobs, and says whether a promise has held."""

import argparse
import importlib.util
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from asr_core.drill.comparison import Level, Tolerance, column_gap, compare
from asr_core.drill.jobs import Process, kill, wait_for

import jobs
import made_up
from jobs import Job

TOOLS = Path(__file__).resolve().parent
_ROOM = 0.25  # the share of a run's activations for which a cap or a neighbour leaves room
SAVE_EVERY, REDONE, _KILLED_STEPS, CURVE_POINTS = 20, 3, 40, 6
# cuDNN's convolutions would otherwise round to TF32, by an algorithm that depends on the batch.
FULL_FLOAT32 = {"NVIDIA_TF32_OVERRIDE": "0"}


class Verdict(NamedTuple):
    held: bool
    finding: str
    figures: dict[str, Any] = {}  # noqa: RUF012 (never changed)


class Sizes(NamedTuple):
    utterances: int
    longest_seconds: float
    heavy: tuple[str, ...]  # a run whose memory is mostly activations
    learning: tuple[str, ...]  # one whose loss falls
    benchmark: tuple[str, ...]


_SIZES = {
    "cuda": Sizes(
        300,
        12.0,
        ("model.subsampling_channels=256", "train.batch_seconds=600", "train.max_steps=3"),
        ("train.batch_seconds=60", "train.max_steps=240"),
        ("--model", "full", "--most-seconds", "16"),
    ),
    "cpu": Sizes(
        80,
        3.0,
        ("model.subsampling_channels=120", "train.batch_seconds=120", "train.max_steps=2"),
        ("train.batch_seconds=8", "train.max_steps=48", "model.dim=32", "model.hidden_dim=64"),
        ("--model", "tiny", "--updates", "3", "--batch-seconds", "30", "--workers", "1"),
    ),
}


class Parts:
    """Its methods may run side by side. A run that several compare with is made once."""

    def __init__(self, folder: Path, device: str, recipe: str, half: str) -> None:
        self._folder, self._device, self._half, self._sizes = folder, device, half, _SIZES[device]
        durations = np.linspace(1.5, self._sizes.longest_seconds, self._sizes.utterances)
        made_up.write_part(folder / "corpus" / "train", durations)
        made_up.write_part(folder / "corpus" / "dev", durations[:4])
        common = ["+exp=tiny", "model.layers=2", "model.decoder_layers=1", f"device={device}"]
        common += [f"data.corpus_dir='{folder / 'corpus'}'", "data.train=[train]", "data.dev=[dev]"]
        common += ["train.accelerate=false"]
        common += ["precision=fp32", "data.num_workers=1", "distributed.threads=1"]
        self._arguments = argparse.Namespace(dir=folder, recipe=recipe, overrides=common)
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._finished: dict[str, Job] = {}
        self._heavy = (*self._sizes.heavy, "model.dropout=0", "memory.preflight=false")
        self._heavy += ("train.micro_batch_seconds=10000",)
        if device == "cpu":  # under any cap the allocator returns what is freed, as it must here
            self._heavy += ("memory.limit_mb=3000",)
        self._learning = (*self._sizes.learning, "optim=madam", "optim.lr=3e-3")
        self._learning += ("schedule.warmup_steps=10", "train.validate_every_steps=null")

    def tests(self, ranks: int) -> Verdict:
        return self._pytest("tests", "tests/trainer/test_cuda.py")

    def cap(self, ranks: int) -> Verdict:
        """Real OOMs under memory.limit_mb, on the last rank."""
        least, room = self._memory(ranks)
        caps = ["null"] * (ranks - 1) + [f"{least + room:.0f}"]
        job = self._job(f"cap-{ranks}", ranks, *self._heavy, f"memory.limit_mb=[{','.join(caps)}]")
        return self._after_ooms(job, job.start())

    def neighbour(self, ranks: int) -> Verdict:
        """Real OOMs because another process takes the last rank's memory once the run has begun."""
        least, room = self._memory(ranks)
        job = self._job(f"neighbour-{ranks}", ranks, *self._heavy)
        with self._neighbour_on(ranks - 1) as neighbour:
            process = job.start()
            wait_for((job.exp_dir / "metrics.jsonl").exists, process)  # the model is built
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGSTOP)
                if neighbour:  # CUDA's libraries have yet to load their kernels, and need room too
                    _ask(neighbour, f"{room + 600:.0f}")
                else:  # on a CPU a neighbour would wake the OOM killer, so we lower the limit
                    limit = int((least + room) * 2**20)
                    _last_rank(process).rlimit(
                        resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY)
                    )
                os.killpg(process.pid, signal.SIGCONT)
            return self._after_ooms(job, process)

    def kill(self, ranks: int) -> Verdict:
        """kill -9 between two checkpoints, and the same command again, with dropout."""
        settings = [f"train.max_steps={_KILLED_STEPS}", f"checkpoint.every_steps={SAVE_EVERY}"]
        settings += ["checkpoint.background=false"]
        job = self._job(f"killed-{ranks}", ranks, *self._learning, *settings)
        process = job.start()
        wait_for(lambda: len(job.column("step")) >= SAVE_EVERY + REDONE, process)
        job.kill()
        before = job.column("loss")[SAVE_EVERY:][:REDONE]
        if job.start().wait():
            return failure(job)
        if [event["step"] for event in job.events("resume")] != [SAVE_EVERY]:
            return Verdict(False, f"the run did not resume at step {SAVE_EVERY}: see {job.output}")
        reference = self._curve(ranks, "fp32")
        same = job.column("utterances") == reference.column("utterances")[:_KILLED_STEPS]
        redone = float(abs(np.divide(job.column("loss")[SAVE_EVERY:][:REDONE], before) - 1).max())
        whole = column_gap(job, reference, "loss")
        # CUDA's CTC adds its gradient up in no fixed order, and training magnifies the rounding.
        # So the close comparison is with the updates that the kill has undone.
        most_redone, most_whole = (1e-4, 0.25) if self._device == "cuda" else (0, 0)
        return Verdict(
            same and redone <= most_redone and whole <= most_whole,
            f"{'the same' if same else 'OTHER'} utterances; losses within {redone:.0e} of those "
            f"before the kill, and {whole:.0e} of an unbroken run's",
            {"redone_gap": redone, "loss_gap": whole},
        )

    def curves(self, ranks: int) -> Verdict:
        """The loss falls alike in half precision and in fp32."""
        curves = {
            name: np.reshape(self._curve(ranks, name).column("loss"), (CURVE_POINTS, -1)).mean(1)
            for name in ("fp32", self._half)
        }
        full, half = curves.values()
        gap, falls = float(abs(half / full - 1).max()), bool(full[-1] < 0.9 * full[0])
        finding = f"{self._half} within {gap:.1%} of fp32, which goes from {full[0]:.2f} to "
        figures = {"gap": gap, "curves": {name: x.tolist() for name, x in curves.items()}}
        return Verdict(0 < gap < 0.1 and falls, f"{finding}{full[-1]:.2f}", figures)

    def benchmark(self, ranks: int) -> Verdict:
        loops = ["ours", "accelerated"] if self._device == "cuda" else ["ours"]
        return self._benchmark("benchmark", ranks, "--loops", *loops)

    def _pytest(self, name: str, *paths: str) -> Verdict:
        if missing := [x for x in ("pytest", "hypothesis") if not importlib.util.find_spec(x)]:
            return Verdict(False, f"they cannot run: pip install {' '.join(missing)}")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        command += [f"--basetemp={self._folder / name}", *paths]
        output, environment = self._folder / f"{name}.txt", {"ASR_TEST_DEVICE": self._device}
        code = jobs.start(command, output, cwd=TOOLS.parent, env=os.environ | environment).wait()
        summary = last_line(output).rpartition(" in ")[0]
        held = code == 0 and "passed" in summary
        return Verdict(held, summary if held else f"{summary}: see {output}")

    def _benchmark(self, name: str, ranks: int, *options: str) -> Verdict:
        output, report = (self._folder / f"{name}-{ranks}.{kind}" for kind in ("txt", "json"))
        command = [sys.executable, str(TOOLS / "benchmark.py"), "--made-up", "--json", str(report)]
        command += ["--device", self._device, "--ranks", str(ranks), *self._sizes.benchmark]
        command += options
        if ranks > 1 and self._device == "cuda":
            command += ["--batch-seconds", "1400"]
        environment = {name: x for name, x in os.environ.items() if name not in FULL_FLOAT32}
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(self._folder / "compiled")
        if jobs.start(command, output, env=environment).wait():
            return Verdict(False, f"{last_line(output)} See {output}")
        figures = json.loads(report.read_text())
        form = "{loop} {audio_seconds_per_second:.0f} audio s/s at {batch_seconds:g} s"
        finding = ", ".join(form.format(**each) for each in figures["results"])
        if missed := figures.get("missed"):
            finding += f"; it misses {' and '.join(missed)}"
        return Verdict(not missed, finding, figures)

    def _job(self, name: str, ranks: int, *overrides: str) -> Job:
        return Job(self._arguments, name, f"distributed.nproc={ranks}", *overrides)

    def _once(self, name: str, ranks: int, *overrides: str) -> Job:
        with self._locks[name]:
            if name not in self._finished:
                self._finished[name] = self._job(name, ranks, *overrides)
                self._finished[name].start().wait()
        if not (job := self._finished[name]).has_finished:
            sys.exit(failure(job).finding)
        return job

    def _curve(self, ranks: int, precision: str) -> Job:
        return self._once(f"{precision}-{ranks}", ranks, *self._learning, f"precision={precision}")

    def _roomy(self) -> Job:
        return self._once("roomy", 1, *self._heavy)

    def _memory(self, ranks: int) -> tuple[float, float]:
        """The MB that a rank needs for one utterance at a time, and the room to leave above it."""
        singly = self._once("singly", 1, *self._heavy, "train.micro_batch_seconds=1")
        least, most = (max(job.column("peak_memory_mb")) for job in (singly, self._roomy()))
        return least + 20, _ROOM * (most - least) / ranks

    def _after_ooms(self, job: Job, process: Process) -> Verdict:
        if process.wait():
            return failure(job)
        if not any(job.column("oom_retries")):
            return Verdict(False, f"the run never ran out of memory: see {job.output}")
        return same_run(job, self._roomy())

    @contextmanager
    def _neighbour_on(self, gpu: int) -> Iterator[subprocess.Popen[bytes] | None]:
        if self._device == "cpu":
            yield None
            return
        command = [sys.executable, str(TOOLS / "take_memory.py"), str(gpu)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = jobs.start(command, self._folder / "neighbour.txt", **pipes)
        try:
            _ask(process, None)
            yield process
        finally:
            kill(process)


def _ask(neighbour: subprocess.Popen[bytes], line: str | None) -> None:
    """Send it `line`, if any, and wait for its next answer."""
    assert neighbour.stdin and neighbour.stdout
    if line:
        neighbour.stdin.write(f"{line}\n".encode())
        neighbour.stdin.flush()
    if not neighbour.stdout.readline():
        sys.exit("the process that was to take the memory has failed: see neighbour.txt")


def _last_rank(launcher: Process) -> psutil.Process:
    parent = psutil.Process(launcher.pid)
    ranks = [child for child in parent.children() if "spawn_main" in str(child.cmdline())]
    return max(ranks, key=lambda rank: rank.pid, default=parent)


def same_run(job: Job, reference: Job, most: float = 1e-4) -> Verdict:
    """Without dropout: whether this is the same run, however it was split."""
    found, retries = compare(job, reference, Tolerance(most, most)), sum(job.column("oom_retries"))
    same = found.level.reaches(Level.SAME_OBJECTIVE)
    finding = f"{'the same run' if same else 'DIFFERENT'}: {retries} retries, {found.gaps}"
    return Verdict(same, finding, {"retries": retries})


def failure(job: Job) -> Verdict:
    return Verdict(False, f"a run has failed: {last_line(job.output)[:200]} See {job.output}")


def last_line(path: Path) -> str:
    return path.read_text(errors="replace").strip().rpartition("\n")[2]
