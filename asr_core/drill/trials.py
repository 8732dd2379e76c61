"""The drill's trials. Each brings a fault about, proves that it happened, and judges the run."""

import shutil
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from random import Random
from typing import Any

import psutil

from asr_core.checkpoint.format import MODEL
from asr_core.drill import damage
from asr_core.drill.causes import Spread, first_departure
from asr_core.drill.comparison import Level, Tolerance, compare
from asr_core.drill.examination import Findings
from asr_core.drill.probed_job import ProbedJob
from asr_core.errors import Failed, Refused, Stopped
from asr_core.run.memory import MB
from asr_core.system import processes

HELD, FAILED, NOT_TRIED = "held", "FAILED", "not tried"
_EXACT_DEVICES = ("cpu",)
_ROOMS = (0.5, 0.2, 0.05)  # the shares of an update's memory to leave, until one is too little
# Rounding now and then puts a ReLU on the other side of zero, which shows in a small model.
_SPLIT = Tolerance(loss=1e-4, gradient=1e-3)


@dataclass(frozen=True)
class Result:
    verdict: str
    happened: str
    level: Level | None = None
    causes: list[str] = field(default_factory=list)


class _Unfinished(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


class Drill:
    """Trials of one command, in the folder `scratch`. `tick` is called while a job runs."""

    def __init__(
        self,
        script: Path,
        overrides: list[str],
        scratch: Path,
        tick: Callable[[], object] = lambda: None,
    ) -> None:
        self._script, self._overrides, self._scratch, self._tick = script, overrides, scratch, tick
        self._lost_in_a_resume: list[str] = []
        self._jobs: list[ProbedJob] = []  # those of the trial under way
        self.trials: dict[str, Callable[[], Result]] = {
            "two clean runs": lambda: self._twins[0],
            "kill -9 in an update": partial(self._interrupted, "update"),
            "kill -9 in a save": partial(self._interrupted, "save"),
            "kill -9 in validation": partial(self._interrupted, "validation"),
            "stop signal": partial(self._interrupted, "stop"),
            "damaged checkpoint": self._damaged,
            "out of memory": self._out_of_memory,
            "other ranks and workers": self._other_ranks,
        }

    def run(self, name: str) -> Result:
        """Raises the clean run's refusal, or its failure."""
        if name != "two clean runs" and self._twins[0].verdict != HELD:
            return Result(NOT_TRIED, "it needs two clean runs that agree")
        try:
            return self.trials[name]()
        except _Unfinished as unfinished:
            return unfinished.result
        finally:
            while self._jobs:  # a large model's would fill the disk
                shutil.rmtree(self._jobs.pop().exp_dir / "checkpoints", ignore_errors=True)

    @cached_property
    def clean(self) -> ProbedJob:
        job = ProbedJob(self._script, self._scratch / "clean", self._overrides)
        code = self._start(job)
        if code == Refused.exit_code:
            raise Refused(job.ending.removeprefix("Refused: "))
        if code:
            raise Failed(f"The clean run {processes.describe_exit(code)}. {job.ending}")
        if not job.notes.updates():
            raise Refused(
                f"{self._script} has made no update. Name a recipe's train.py, with settings that "
                "make it train."
            )
        return job

    @property
    def setup(self) -> dict[str, Any]:
        """The clean run's device, precision, ranks and workers."""
        return self.clean.notes.last("start")

    @property
    def is_exact(self) -> bool:
        return self.setup["device"] in _EXACT_DEVICES

    @cached_property
    def _twins(self) -> tuple[Result, Spread]:
        clean, job = self.clean, self._job("clean-again")
        try:
            self._finish(job)
        except _Unfinished as unfinished:
            return unfinished.result, Spread()
        spread = Spread(None if self.is_exact else (job, clean))
        return self._judge(job, f"{len(job.metrics)} updates each", spread, is_twin=True), spread

    def _interrupted(self, place: str) -> Result:
        job = self._job(place if place == "stop" else f"killed-in-{place}", fault=place)
        code, fault = self._start(job), job.notes.last("fault")
        if code != (Stopped.exit_code if place == "stop" else -signal.SIGKILL) or not fault:
            if code:
                raise _Unfinished(_ended(job, code))
            return Result(NOT_TRIED, "the run ended before the fault could strike")
        job.orders = replace(job.orders, fault=None)
        how = "SIGTERM" if place == "stop" else "killed"
        return self._resumed(job, f"{how} at step {fault['step']}")

    def _damaged(self) -> Result:
        job = self._copy(self.clean, "damaged")
        newest = job.checkpoints[-1]
        what = damage.flip_bit(newest / MODEL, Random(0))
        result = self._resumed(job, f"{what} of step {job.metrics[-1]['step']}")
        if not job.events("damaged_checkpoint"):
            return Result(FAILED, f"{what}, which went unnoticed")
        return result

    def _resumed(self, job: ProbedJob, happened: str) -> Result:
        self._finish(job)
        if not (resumes := job.events("resume")):
            return Result(NOT_TRIED, f"{happened}, but there was no checkpoint to resume from")
        happened += f", resumed from {resumes[-1]['step']}"
        result = self._judge(job, happened, self._twins[1])
        self._lost_in_a_resume += result.causes
        return result

    def _judge(
        self, job: ProbedJob, happened: str, spread: Spread, is_twin: bool = False
    ) -> Result:
        """For a run with the clean run's micro-batches."""
        found = compare(job, self.clean, spread.tolerance)
        promised = Level.BIT_IDENTICAL if self.is_exact else Level.SAME_OBJECTIVE
        if not found.bit_identical:
            happened += f"; {found.gaps}"
        validated = [{x["step"] for x in run.events("validation")} for run in (job, self.clean)]
        if departure := first_departure(job, self.clean, spread):
            cause = departure.between_clean_runs() if is_twin else departure.after_a_fault()
            if job.column("micro_batches") != self.clean.column("micro_batches"):
                cause = (
                    "The runs had different micro-batches, and so different dropout masks. Is "
                    "another process using the memory? Set train.micro_batch_seconds to what fits."
                )
        elif not found.level.reaches(promised):
            cause = (
                "All updates were the same, but the last checkpoints differ. Look at what changes "
                "buffers or `trainer.state` outside an update, as in validation."
            )
        elif validated[0] != validated[1]:
            cause = (
                "The runs validated at different steps. Let the loop decide by "
                "`trainer.validation_due` or by the step, not by a count of its own."
            )
        else:
            return Result(HELD, happened, found.level)
        level = Level.SAME_UTTERANCES if found.level is Level.SAME_OBJECTIVE else found.level
        return Result(FAILED, happened, level, [cause])

    @cached_property
    def _steady(self) -> ProbedJob:
        """The reference for the trials that split a batch."""
        settings: dict[str, Any] = {"memory.preflight": True}  # so that nothing is set aside
        if not self.setup["is_capped"]:  # only under a cap does the heap shrink after an update
            settings["memory.limit_mb"] = psutil.virtual_memory().total // MB
        folder = self._scratch / "steady"
        job = ProbedJob(self._script, folder, self._overrides, steady=True, settings=settings)
        self._finish(job)
        return job

    def _out_of_memory(self) -> Result:
        reference = self._steady
        _, *notes = reference.notes.updates(self.setup["ranks"] - 1).values()
        needed = max((note["growth_mb"] for note in notes), default=0)
        for number, share in enumerate(_ROOMS, 1):
            room, settings = share * needed, reference.orders.settings
            job = self._job(f"capped-{number}", steady=True, settings=settings, room_mb=room)
            if (code := self._start(job)) == Stopped.exit_code:  # as it may, outside a batch
                job.orders = replace(job.orders, room_mb=None)
                code = self._start(job)
            if code:
                raise _Unfinished(_ended(job, code))
            if retries := sum(job.column("oom_retries")):
                happened = f"retried {retries}x, with {room:.0f} of an update's {needed:.0f} MB"
                return self._judge_split(job, happened)
        advice = "raise train.batch_seconds"
        return Result(NOT_TRIED, f"no cap was felt, as an update takes {needed:.0f} MB: {advice}")

    def _other_ranks(self) -> Result:
        reference, setup = self._steady, self.setup
        ranks, workers = 2 if setup["ranks"] == 1 else 1, 0 if setup["workers"] else 1
        change: dict[str, Any] = {"distributed.nproc": ranks}
        if has_one_gpu := setup["device"] == "cuda" and setup["gpus"] < ranks:
            longest = max(x["audio_seconds"] / x["micro_batches"] for x in reference.metrics)
            change = {"train.micro_batch_seconds": longest / 2}
        settings = reference.orders.settings | change | {"data.num_workers": workers}
        job = self._copy(reference, "other-ranks", steady=True, settings=settings)
        for checkpoint in job.checkpoints[1:]:
            shutil.rmtree(checkpoint)
        job.notes.forget()
        self._finish(job)
        now = job.notes.last("start")
        happened = f"ranks {setup['ranks']} to {now['ranks']}"
        if has_one_gpu:
            happened = "one GPU, so halved micro-batches stood in for two ranks"
            if sum(job.column("micro_batches")) <= sum(reference.column("micro_batches")):
                return Result(NOT_TRIED, "one GPU, and micro-batches that cannot be halved")
        elif now["ranks"] == setup["ranks"]:
            return Result(NOT_TRIED, "the script does not follow distributed.nproc")
        happened += f", workers {setup['workers']} to {now['workers']}, after step {now['step']}"
        return self._judge_split(job, happened, self._lost_in_a_resume)

    def _judge_split(self, job: ProbedJob, happened: str, known: list[str] | None = None) -> Result:
        """`known` are causes that other trials have found, and that would show in this one too."""
        found = compare(job, self._steady, _SPLIT)
        shown = f"{happened}; {found.gaps}"
        if departure := first_departure(job, self._steady, None):
            return Result(FAILED, shown, found.level, [departure.after_a_fault()])
        if found.level.reaches(Level.SAME_OBJECTIVE):
            return Result(HELD, shown, Level.SAME_OBJECTIVE)
        causes, still_draws = self._findings
        if still_draws and not causes:
            happened += "; gradients not compared, as the drill cannot stop the recipe's draws"
            return Result(HELD, happened, found.level)
        unknown = (
            "Splitting a batch changes the gradient, but no experiment on two short utterances "
            "shows why. Look at the backward pass, and at what depends on a batch's shape."
        )
        return Result(FAILED, shown, found.level, causes or (known or [unknown])[:1])

    @cached_property
    def _findings(self) -> Findings:
        settings = {"distributed.nproc": 1, "data.num_workers": 0, "train.accelerate": False}
        job = self._job("examination", steady=True, examine=True, settings=settings)
        self._start(job)
        if note := job.notes.last("examination"):
            return Findings(note["causes"], note["still_draws"])
        return Findings([f"The search for the cause has failed. {job.ending}"], still_draws=False)

    def _job(self, name: str, **orders: Any) -> ProbedJob:
        self._jobs.append(ProbedJob(self._script, self._scratch / name, self._overrides, **orders))
        return self._jobs[-1]

    def _copy(self, source: ProbedJob, name: str, **orders: Any) -> ProbedJob:
        job = self._job(name, **orders)
        shutil.copytree(source.exp_dir, job.exp_dir)
        return job

    def _finish(self, job: ProbedJob) -> None:
        if code := self._start(job):
            raise _Unfinished(_ended(job, code))

    def _start(self, job: ProbedJob) -> int:
        """Run it to its end. However this is left, none of its processes is."""
        try:
            process = job.start()
            while True:
                try:
                    return process.wait(timeout=0.5)
                except subprocess.TimeoutExpired:
                    self._tick()
        finally:
            job.kill()


def _ended(job: ProbedJob, code: int) -> Result:
    happened = f"{job.output.name}: the run {processes.describe_exit(code)}"
    return Result(FAILED, happened, causes=[job.ending])
