"""The drill's trials. Each causes a fault, proves that it happened, and judges the run."""

import shutil
import signal
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from random import Random
from typing import Any

import psutil

from asr_core.checkpoint.format import MODEL
from asr_core.drill import damage
from asr_core.drill.causes import Spread, first_divergence
from asr_core.drill.comparison import Level, Tolerance, compare
from asr_core.drill.diagnosis import Findings
from asr_core.drill.probed_job import ProbedJob
from asr_core.errors import Failed, Refused, Stopped
from asr_core.run.memory import MB
from asr_core.system import processes

HELD = "held"
FAILED = "FAILED"
NOT_TRIED = "not tried"
_EXACT_DEVICES = ("cpu",)
# A rank is left these shares of an update's memory in turn, until it runs out.
_HEADROOM_SHARES = (0.5, 0.2, 0.05)
# Rounding now and then puts a ReLU on the other side of zero, which shows in a small model.
_SPLIT_TOLERANCE = Tolerance(loss=1e-4, gradient=1e-3)


@dataclass(frozen=True)
class Result:
    """The outcome of a trial: its verdict, what happened, the level reached and likely causes."""

    verdict: str
    description: str
    level: Level | None = None
    causes: list[str] = field(default_factory=list)


class _JobFailed(Exception):
    """Raised to end a trial, with its result, when one of its jobs fails."""

    def __init__(self, result: Result) -> None:
        self.result = result


class Drill:
    """The trials of one training command, by name in `trials`.

    Args:
        script: The recipe's `train.py`.
        overrides: Its Hydra overrides.
        scratch: The folder for all runs.
        on_wait: Called twice a second while a job runs.
    """

    def __init__(
        self,
        script: Path,
        overrides: list[str],
        scratch: Path,
        on_wait: Callable[[], object] = lambda: None,
    ) -> None:
        self._script = script
        self._overrides = overrides
        self._scratch = scratch
        self._on_wait = on_wait
        self._resume_causes: list[str] = []
        self._jobs: list[ProbedJob] = []  # of the current trial
        self.trials: dict[str, Callable[[], Result]] = {
            "two clean runs": lambda: self._clean_pair[0],
            "kill -9 in an update": partial(self._try_interruption, "update"),
            "kill -9 in a save": partial(self._try_interruption, "save"),
            "kill -9 in validation": partial(self._try_interruption, "validation"),
            "stop signal": partial(self._try_interruption, "stop"),
            "damaged checkpoint": self._try_damage,
            "out of memory": self._try_out_of_memory,
            "other ranks and workers": self._try_other_ranks,
        }

    def run(self, name: str) -> Result:
        """Run the trial `name`. If the clean run is refused or fails, raise that error."""
        if name != "two clean runs" and self._clean_pair[0].verdict != HELD:
            return Result(NOT_TRIED, "it needs two clean runs that agree")
        try:
            return self.trials[name]()
        except _JobFailed as failure:
            return failure.result
        finally:
            while self._jobs:  # A large model's checkpoints would fill the disk.
                shutil.rmtree(self._jobs.pop().exp_dir / "checkpoints", ignore_errors=True)

    @cached_property
    def clean(self) -> ProbedJob:
        """The finished run without faults, which is made on first use."""
        job = ProbedJob(self._script, self._scratch / "clean", self._overrides)
        code = self._run_job(job)
        if code == Refused.exit_code:
            raise Refused(job.last_message.removeprefix("Refused: "))
        if code:
            raise Failed(f"The clean run {processes.describe_exit(code)}. {job.last_message}")
        if not job.log.updates():
            raise Refused(
                f"{self._script} has made no update. Name a recipe's train.py, with settings that "
                "make it train."
            )
        return job

    @property
    def setup(self) -> dict[str, Any]:
        """The clean run's device, precision, ranks and workers."""
        return self.clean.log.last("start")

    @property
    def is_exact(self) -> bool:
        """True if runs on this device are promised to be bit-identical."""
        return self.setup["device"] in _EXACT_DEVICES

    @cached_property
    def _clean_pair(self) -> tuple[Result, Spread]:
        """The result of repeating the clean run, and the gaps that it allows the other trials."""
        clean = self.clean
        job = self._new_job("clean-again")
        try:
            self._run_to_success(job)
        except _JobFailed as failure:
            return failure.result, Spread()
        spread = Spread(None if self.is_exact else (job, clean))
        return self._judge(job, f"{len(job.metrics)} updates each", spread, is_clean=True), spread

    def _try_interruption(self, place: str) -> Result:
        job = self._new_job(place if place == "stop" else f"killed-in-{place}", fault=place)
        code = self._run_job(job)
        fault = job.log.last("fault")
        expected_code = Stopped.exit_code if place == "stop" else -signal.SIGKILL
        if code != expected_code or not fault:
            if code:
                raise _JobFailed(_failure_result(job, code))
            return Result(NOT_TRIED, "the run ended before the fault could strike")
        job.options = replace(job.options, fault=None)
        how = "SIGTERM" if place == "stop" else "killed"
        return self._resume_and_judge(job, f"{how} at step {fault['step']}")

    def _try_damage(self) -> Result:
        job = self._copy_job(self.clean, "damaged")
        newest = job.checkpoints[-1]
        what = damage.flip_bit(newest / MODEL, Random(0))
        result = self._resume_and_judge(job, f"{what} of step {job.metrics[-1]['step']}")
        if not job.events("damaged_checkpoint"):
            return Result(FAILED, f"{what}, which went unnoticed")
        return result

    def _resume_and_judge(self, job: ProbedJob, description: str) -> Result:
        self._run_to_success(job)
        resumes = job.events("resume")
        if not resumes:
            return Result(NOT_TRIED, f"{description}, but there was no checkpoint to resume from")
        description += f", resumed from {resumes[-1]['step']}"
        result = self._judge(job, description, self._clean_pair[1])
        self._resume_causes += result.causes
        return result

    def _judge(
        self, job: ProbedJob, description: str, spread: Spread, is_clean: bool = False
    ) -> Result:
        """Judge a run that should have the clean run's micro-batches."""
        comparison = compare(job, self.clean, spread.tolerance)
        promised = Level.BIT_IDENTICAL if self.is_exact else Level.SAME_OBJECTIVE
        if not comparison.bit_identical:
            description += f"; {comparison.gaps}"
        divergence = first_divergence(job, self.clean, spread)
        if divergence:
            if job.column("micro_batches") != self.clean.column("micro_batches"):
                cause = (
                    "The runs had different micro-batches, and so different dropout masks. Is "
                    "another process using the memory? Set train.micro_batch_seconds to what fits."
                )
            elif is_clean:
                cause = divergence.explain_between_clean_runs()
            else:
                cause = divergence.explain_after_fault()
        elif not comparison.level.reaches(promised):
            cause = (
                "All updates were the same, but the last checkpoints differ. Look at what changes "
                "buffers or `trainer.state` outside an update, as in validation."
            )
        elif _validation_steps(job) != _validation_steps(self.clean):
            cause = (
                "The runs validated at different steps. Let the loop decide by "
                "`trainer.validation_due` or by the step, not by a count of its own."
            )
        else:
            return Result(HELD, description, comparison.level)
        level = comparison.level
        if level is Level.SAME_OBJECTIVE:  # The run has diverged, even if within the tolerance.
            level = Level.SAME_UTTERANCES
        return Result(FAILED, description, level, [cause])

    @cached_property
    def _deterministic_run(self) -> ProbedJob:
        """The reference for the trials that split a batch differently."""
        settings: dict[str, Any] = {"memory.preflight": True}  # Then nothing is set aside.
        if not self.setup["is_capped"]:  # Only under a cap does the heap shrink after an update.
            settings["memory.limit_mb"] = psutil.virtual_memory().total // MB
        folder = self._scratch / "steady"
        job = ProbedJob(
            self._script, folder, self._overrides, deterministic=True, settings=settings
        )
        self._run_to_success(job)
        return job

    def _try_out_of_memory(self) -> Result:
        reference = self._deterministic_run
        _, *records = reference.log.updates(self.setup["ranks"] - 1).values()
        needed = max((record["growth_mb"] for record in records), default=0)
        for number, share in enumerate(_HEADROOM_SHARES, 1):
            headroom = share * needed
            settings = reference.options.settings
            job = self._new_job(
                f"capped-{number}", deterministic=True, settings=settings, headroom_mb=headroom
            )
            code = self._run_job(job)
            if code == Stopped.exit_code:  # A run may stop if memory runs out outside a batch.
                job.options = replace(job.options, headroom_mb=None)
                code = self._run_job(job)
            if code:
                raise _JobFailed(_failure_result(job, code))
            retries = sum(job.column("oom_retries"))
            if retries:
                description = (
                    f"retried {retries}x, with {headroom:.0f} of an update's {needed:.0f} MB"
                )
                return self._judge_split(job, description)
        advice = "raise train.batch_seconds"
        return Result(NOT_TRIED, f"no cap was felt, as an update takes {needed:.0f} MB: {advice}")

    def _try_other_ranks(self) -> Result:
        reference = self._deterministic_run
        setup = self.setup
        ranks = 2 if setup["ranks"] == 1 else 1
        workers = 0 if setup["workers"] else 1
        change: dict[str, Any] = {"distributed.nproc": ranks}
        has_one_gpu = setup["device"] == "cuda" and setup["gpus"] < ranks
        if has_one_gpu:
            longest = max(x["audio_seconds"] / x["micro_batches"] for x in reference.metrics)
            change = {"train.micro_batch_seconds": longest / 2}
        settings = reference.options.settings | change | {"data.num_workers": workers}
        job = self._copy_job(reference, "other-ranks", deterministic=True, settings=settings)
        for checkpoint in job.checkpoints[1:]:
            shutil.rmtree(checkpoint)
        job.log.clear()
        self._run_to_success(job)
        new_setup = job.log.last("start")
        description = f"ranks {setup['ranks']} to {new_setup['ranks']}"
        if has_one_gpu:
            description = "one GPU, so halved micro-batches stood in for two ranks"
            if sum(job.column("micro_batches")) <= sum(reference.column("micro_batches")):
                return Result(NOT_TRIED, "one GPU, and micro-batches that cannot be halved")
        elif new_setup["ranks"] == setup["ranks"]:
            return Result(NOT_TRIED, "the script does not follow distributed.nproc")
        description += f", workers {setup['workers']} to {new_setup['workers']}"
        description += f", after step {new_setup['step']}"
        return self._judge_split(job, description, self._resume_causes)

    def _judge_split(
        self, job: ProbedJob, description: str, known_causes: list[str] | None = None
    ) -> Result:
        """Judge a run whose batches are split differently.

        `known_causes` are those that other trials have found, and that would show in this one too.
        """
        comparison = compare(job, self._deterministic_run, _SPLIT_TOLERANCE)
        with_gaps = f"{description}; {comparison.gaps}"
        divergence = first_divergence(job, self._deterministic_run, None)
        if divergence:
            return Result(FAILED, with_gaps, comparison.level, [divergence.explain_after_fault()])
        if comparison.level.reaches(Level.SAME_OBJECTIVE):
            return Result(HELD, with_gaps, Level.SAME_OBJECTIVE)
        causes, still_draws = self._findings
        if still_draws and not causes:
            description += "; gradients not compared, as the drill cannot stop the recipe's draws"
            return Result(HELD, description, comparison.level)
        unknown = (
            "Splitting a batch changes the gradient, but no experiment on two short utterances "
            "shows why. Look at the backward pass, and at what depends on a batch's shape."
        )
        if not causes:
            causes = known_causes[:1] if known_causes else [unknown]
        return Result(FAILED, with_gaps, comparison.level, causes)

    @cached_property
    def _findings(self) -> Findings:
        settings = {"distributed.nproc": 1, "data.num_workers": 0, "train.accelerate": False}
        job = self._new_job("examination", deterministic=True, diagnose=True, settings=settings)
        self._run_job(job)
        record = job.log.last("examination")
        if record:
            return Findings(record["causes"], record["still_draws"])
        cause = f"The search for the cause has failed. {job.last_message}"
        return Findings([cause], still_draws=False)

    def _new_job(self, name: str, **options: Any) -> ProbedJob:
        job = ProbedJob(self._script, self._scratch / name, self._overrides, **options)
        self._jobs.append(job)
        return job

    def _copy_job(self, source: ProbedJob, name: str, **options: Any) -> ProbedJob:
        job = self._new_job(name, **options)
        shutil.copytree(source.exp_dir, job.exp_dir)
        return job

    def _run_to_success(self, job: ProbedJob) -> None:
        code = self._run_job(job)
        if code:
            raise _JobFailed(_failure_result(job, code))

    def _run_job(self, job: ProbedJob) -> int:
        return job.run(on_wait=self._on_wait)


def _validation_steps(job: ProbedJob) -> set[int]:
    return {event["step"] for event in job.events("validation")}


def _failure_result(job: ProbedJob, code: int) -> Result:
    description = f"{job.output.name}: the run {processes.describe_exit(code)}"
    return Result(FAILED, description, causes=[job.last_message])
