"""The parts of `gpu_check.sh` for the plain path. Each runs real jobs, and checks a promise."""

import importlib.util
import json
import os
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
from asr_core.drill.jobs import Job, Process, Spawner, find_ranks, kill, limit_memory, wait_for
from asr_core.system.resources import RECIPES
from benchmarks import synthetic

ROOT = Path(__file__).resolve().parent.parent
SAVE_EVERY = 20
REDONE = 3  # A kill comes so many updates after a checkpoint.
_CURVE_POINTS = 6
_KILLED_STEPS = 40
_FATAL_STEP = 6
_HEADROOM = 0.25  # A cap or a neighbour leaves memory for this share of a run's activations.
# cuDNN's convolutions would otherwise round to TF32, by an algorithm that depends on the batch.
FULL_FLOAT32 = {"NVIDIA_TF32_OVERRIDE": "0"}


class Verdict(NamedTuple):
    """The result of a part: whether its promise held, a line for the table, and its figures."""

    held: bool
    finding: str
    figures: dict[str, Any] = {}  # noqa: RUF012 (never changed)


class Sizes(NamedTuple):
    """The corpus, and the overrides and options that suit a device."""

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
    """The checks of the plain path, as methods that take the number of ranks.

    They may run in parallel threads. A run that several of them compare with is made once.

    Args:
        folder: The scratch folder for the corpus and the runs.
        device: "cuda" or "cpu".
        recipe: The name of a recipe, or the absolute path of its folder.
        half: The device's 16-bit precision, "bf16" or "fp16".
    """

    def __init__(self, folder: Path, device: str, recipe: str, half: str) -> None:
        self._folder = folder
        self._device = device
        self._half = half
        self._sizes = _SIZES[device]
        durations = np.linspace(1.5, self._sizes.longest_seconds, self._sizes.utterances)
        synthetic.write_part(folder / "corpus" / "train", durations)
        synthetic.write_part(folder / "corpus" / "dev", durations[:4])
        common = ["+exp=tiny", "model.layers=2", "model.decoder_layers=1", f"device={device}"]
        common += [f"data.corpus_dir='{folder / 'corpus'}'", "data.train=[train]", "data.dev=[dev]"]
        common += ["train.accelerate=false", "distributed.max_restarts=0"]  # A crash must show.
        common += ["precision=fp32", "data.num_workers=1", "distributed.threads=1"]
        self._overrides = [f"data.prepared_dir={folder / 'prepared'}", *common]
        self._script = RECIPES / recipe / "train.py"
        self.spawner = Spawner()
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._finished: dict[str, Job] = {}
        self._heavy = (*self._sizes.heavy, "model.dropout=0", "memory.preflight=false")
        self._heavy += ("train.micro_batch_seconds=10000",)
        if device == "cpu":  # The allocator must return freed memory, which it does under any cap.
            self._heavy += ("memory.limit_mb=3000",)
        self._learning = (*self._sizes.learning, "optim=madam", "optim.lr=3e-3")
        self._learning += ("schedule.warmup_steps=10", "train.validate_every_steps=null")

    def tests(self, ranks: int) -> Verdict:
        """Run the CUDA tests."""
        return self._pytest("tests", "tests/trainer/test_cuda.py")

    def cap(self, ranks: int) -> Verdict:
        """Check that real OOMs under `memory.limit_mb` on the last rank do not change the run."""
        base_mb, headroom_mb = self._measure_memory(ranks)
        cap = cap_last_rank(ranks, base_mb + headroom_mb)
        job = self._job(f"cap-{ranks}", ranks, *self._heavy, cap)
        return self._judge_after_ooms(job, job.start())

    def neighbour(self, ranks: int) -> Verdict:
        """Check the same when another process takes the last rank's memory after the start."""
        base_mb, headroom_mb = self._measure_memory(ranks)
        job = self._job(f"neighbour-{ranks}", ranks, *self._heavy)
        with self._neighbour_on(ranks - 1) as neighbour:
            process = job.start()
            wait_for((job.exp_dir / "metrics.jsonl").exists, process)  # The model is built by then.
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGSTOP)
                if neighbour:  # CUDA's libraries need memory too, for kernels yet to be loaded.
                    _ask(neighbour, f"{headroom_mb + 600:.0f}")
                else:  # On a CPU a neighbour would wake the OOM killer, so the limit is lowered.
                    limit_memory(_last_rank(process).pid, int((base_mb + headroom_mb) * 2**20))
                os.killpg(process.pid, signal.SIGCONT)
            return self._judge_after_ooms(job, process)

    def kill(self, ranks: int) -> Verdict:
        """Check a resume with dropout, after a kill -9 between two checkpoints."""
        settings = [f"train.max_steps={_KILLED_STEPS}", f"checkpoint.every_steps={SAVE_EVERY}"]
        settings += ["checkpoint.background=false"]
        job = self._job(f"killed-{ranks}", ranks, *self._learning, *settings)
        job.run_and_kill(SAVE_EVERY + REDONE)
        before = job.column("loss")[SAVE_EVERY:][:REDONE]
        if job.run():
            return failed_verdict(job)
        if [event["step"] for event in job.events("resume")] != [SAVE_EVERY]:
            return Verdict(False, f"the run did not resume at step {SAVE_EVERY}: see {job.output}")
        reference = self._curve(ranks, "fp32")
        same = job.column("utterances") == reference.column("utterances")[:_KILLED_STEPS]
        redone = float(abs(np.divide(job.column("loss")[SAVE_EVERY:][:REDONE], before) - 1).max())
        overall = column_gap(job, reference, "loss")
        # CUDA's CTC adds its gradient up in no fixed order, and training magnifies the rounding.
        # So the close comparison is with the updates that the kill has undone.
        max_redone, max_overall = (1e-4, 0.25) if self._device == "cuda" else (0, 0)
        return Verdict(
            same and redone <= max_redone and overall <= max_overall,
            f"{'the same' if same else 'OTHER'} utterances; losses within {redone:.0e} of those "
            f"before the kill, and {overall:.0e} of an unbroken run's",
            {"redone_gap": redone, "loss_gap": overall},
        )

    def lost_rank(self, ranks: int) -> Verdict:
        """Check that a death inside a reduction costs no update, and that the job goes on."""
        steps = f"train.max_steps={_FATAL_STEP + REDONE}"
        job = self._job("lost-rank", ranks, *self._learning, steps, "distributed.max_restarts=1")
        job.script = ROOT / "tools" / "die_in_reduction.py"
        job.output.parent.mkdir()
        environment = os.environ | {
            "ASR_CHECKED_RECIPE": str(self._script.parent),
            "ASR_DEATH_MARKER": str(self._folder / "lost-rank.marker"),
            "ASR_DEATH_STEP": str(_FATAL_STEP),
        }
        command = [sys.executable, *job.arguments()]
        if self.spawner.start(command, job.output, env=environment).wait():
            return failed_verdict(job)
        recoveries = job.events("recovered")
        if [(x["step"], x["ranks"]) for x in recoveries] != [(_FATAL_STEP - 1, ranks)]:
            return Verdict(False, f"it did not go on from step {_FATAL_STEP - 1}: see {job.output}")
        reference = self._curve(ranks, "fp32")
        made = len(job.metrics)
        same = job.column("utterances") == reference.column("utterances")[:made]
        gap = column_gap(job, reference, "loss")
        seconds = recoveries[0]["seconds"]
        return Verdict(
            same and gap <= (1e-2 if self._device == "cuda" else 0),
            f"no update lost, ready again after {seconds:.0f} s; {'the same' if same else 'OTHER'} "
            f"utterances, losses within {gap:.0e} of an unbroken run's",
            {"seconds": seconds, "loss_gap": gap},
        )

    def curves(self, ranks: int) -> Verdict:
        """Check that the loss falls alike in half precision and in fp32."""
        curves = {name: loss_curve(self._curve(ranks, name)) for name in ("fp32", self._half)}
        full, half = curves.values()
        gap = float(abs(half / full - 1).max())
        falls = bool(full[-1] < 0.9 * full[0])
        finding = f"{self._half} within {gap:.1%} of fp32, which goes from {full[0]:.2f} to "
        figures = {"gap": gap, "curves": {name: x.tolist() for name, x in curves.items()}}
        return Verdict(0 < gap < 0.1 and falls, f"{finding}{full[-1]:.2f}", figures)

    def benchmark(self, ranks: int) -> Verdict:
        """Run the training benchmark, and check its targets where the GPU has any."""
        loops = ["ours", "accelerated"] if self._device == "cuda" else ["ours"]
        return self._benchmark("benchmark", ranks, "--loops", *loops)

    def _pytest(self, name: str, *paths: str) -> Verdict:
        missing = [x for x in ("pytest", "hypothesis") if not importlib.util.find_spec(x)]
        if missing:
            return Verdict(False, f"they cannot run: pip install {' '.join(missing)}")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        command += [f"--basetemp={self._folder / name}", *paths]
        output = self._folder / f"{name}.txt"
        environment = os.environ | {"ASR_TEST_DEVICE": self._device}
        code = self.spawner.start(command, output, cwd=ROOT, env=environment).wait()
        summary = last_line(output).rpartition(" in ")[0]
        held = code == 0 and "passed" in summary
        return Verdict(held, summary if held else f"{summary}: see {output}")

    def _benchmark(self, name: str, ranks: int, *options: str) -> Verdict:
        output, report = (self._folder / f"{name}-{ranks}.{kind}" for kind in ("txt", "json"))
        command = [sys.executable, "-m", "benchmarks.training", "--made-up", "--json", str(report)]
        command += ["--device", self._device, "--ranks", str(ranks), *self._sizes.benchmark]
        command += options
        if ranks > 1 and self._device == "cuda":
            command += ["--batch-seconds", "1400"]
        environment = {name: x for name, x in os.environ.items() if name not in FULL_FLOAT32}
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(self._folder / "compiled")
        if self.spawner.start(command, output, cwd=ROOT, env=environment).wait():
            return Verdict(False, f"{last_line(output)} See {output}")
        figures = json.loads(report.read_text())
        form = "{loop} {audio_seconds_per_second:.0f} audio s/s at {batch_seconds:g} s"
        finding = ", ".join(form.format(**each) for each in figures["results"])
        missed = figures.get("missed")
        if missed:
            finding += f"; it misses {' and '.join(missed)}"
        return Verdict(not missed, finding, figures)

    def _job(self, name: str, ranks: int, *overrides: str) -> Job:
        exp_dir = self._folder / name
        settings = [*self._overrides, f"distributed.nproc={ranks}", *overrides]
        return Job(self._script, exp_dir, settings, exp_dir / "output.txt", self.spawner)

    def _run_once(self, name: str, ranks: int, *overrides: str) -> Job:
        with self._locks[name]:
            if name not in self._finished:
                self._finished[name] = self._job(name, ranks, *overrides)
                self._finished[name].run()
        job = self._finished[name]
        if not job.has_finished:
            sys.exit(failed_verdict(job).finding)
        return job

    def _curve(self, ranks: int, precision: str) -> Job:
        return self._run_once(
            f"{precision}-{ranks}", ranks, *self._learning, f"precision={precision}"
        )

    def _uncapped(self) -> Job:
        return self._run_once("roomy", 1, *self._heavy)

    def _measure_memory(self, ranks: int) -> tuple[float, float]:
        """Return the MB that a rank needs for one utterance at a time, and the MB to add."""
        singly = self._run_once("singly", 1, *self._heavy, "train.micro_batch_seconds=1")
        base_mb, peak = (max(job.column("peak_memory_mb")) for job in (singly, self._uncapped()))
        return base_mb + 20, _HEADROOM * (peak - base_mb) / ranks

    def _judge_after_ooms(self, job: Job, process: Process) -> Verdict:
        if process.wait():
            return failed_verdict(job)
        if not any(job.column("oom_retries")):
            return Verdict(False, f"the run never ran out of memory: see {job.output}")
        return judge_same_run(job, self._uncapped())

    @contextmanager
    def _neighbour_on(self, gpu: int) -> Iterator[subprocess.Popen[bytes] | None]:
        if self._device == "cpu":
            yield None
            return
        command = [sys.executable, str(ROOT / "tools" / "take_memory.py"), str(gpu)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.spawner.start(command, self._folder / "neighbour.txt", **pipes)
        try:
            _ask(process, None)
            yield process
        finally:
            kill(process)


def _ask(neighbour: subprocess.Popen[bytes], line: str | None) -> None:
    """Send `line`, if there is one, to `neighbour`, and wait for its next answer."""
    assert neighbour.stdin and neighbour.stdout
    if line:
        neighbour.stdin.write(f"{line}\n".encode())
        neighbour.stdin.flush()
    if not neighbour.stdout.readline():
        sys.exit("the process that was to take the memory has failed: see neighbour.txt")


def _last_rank(launcher: Process) -> psutil.Process:
    ranks = find_ranks(launcher)
    return ranks[-1] if ranks else psutil.Process(launcher.pid)


def cap_last_rank(ranks: int, limit_mb: float) -> str:
    """Return the override that caps the last of `ranks` at `limit_mb`, and no other."""
    caps = ["null"] * (ranks - 1) + [f"{limit_mb:.0f}"]
    return f"memory.limit_mb=[{','.join(caps)}]"


def judge_same_run(job: Job, reference: Job, tolerance: float = 1e-4) -> Verdict:
    """Check that `job` has the losses and gradients of `reference`, within `tolerance`.

    Both must be without dropout, since their batches may be split differently.
    """
    comparison = compare(job, reference, Tolerance(tolerance, tolerance))
    retries = sum(job.column("oom_retries"))
    same = comparison.level.reaches(Level.SAME_OBJECTIVE)
    finding = f"{'the same run' if same else 'DIFFERENT'}: {retries} retries, {comparison.gaps}"
    return Verdict(same, finding, {"retries": retries})


def loss_curve(job: Job) -> np.ndarray:
    """Return the mean loss of `job` in each of a few equal stretches of its updates."""
    return np.reshape(job.column("loss"), (_CURVE_POINTS, -1)).mean(1)


def failed_verdict(job: Job) -> Verdict:
    """Return the verdict for a `job` that has failed."""
    return Verdict(False, f"a run has failed: {last_line(job.output)[:200]} See {job.output}")


def last_line(path: Path) -> str:
    """Return the last line of the text file `path`."""
    return path.read_text(errors="replace").strip().rpartition("\n")[2]
