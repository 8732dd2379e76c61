"""A series of faults: rerun the same command until it finishes, and compare with a clean run."""

import shutil
import statistics
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from asr_core.drill.comparison import Level, Tolerance, compare
from asr_core.records.journal import METRICS, read_records
from asr_core.storage import files
from tests.campaign import breakpoints
from tests.campaign.attempt import Attempt
from tests.campaign.disk import small_disk
from tests.campaign.faults import inject, intact_checkpoints
from tests.campaign.job import CampaignJob
from tests.campaign.plan import Fault, Series, Setup

_MAX_TRIES = 6
# Over a whole run, rounding now and then puts one of a small model's ReLUs on the other side of 0.
_TOLERANCE = Tolerance(loss=1e-4, gradient=1e-2)
_BEFORE_WORKERS = (
    breakpoints.COMPOSING,
    breakpoints.CLAIMING,
    breakpoints.ASSEMBLING,
    breakpoints.FINDING,
)


def clean_run(setup: Setup, root: Path) -> tuple[CampaignJob, dict[str, float]]:
    """Return the clean run of `setup` below `root`, and the number of calls in each target.

    It is made once, by whichever lane needs it first.
    """
    folder = root / "clean" / str(setup)
    folder.parent.mkdir(exist_ok=True)
    with files.lock_beside(folder):
        if not (folder / "calls.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            job = CampaignJob(setup, folder, folder, root / "corpus")
            calls = dict[str, float]()
            job.overrides.append("distributed.timeout_seconds=120")  # Counting calls is slow.
            for updates in (2, 5):  # Some targets make more calls in a resume, and some fewer.
                attempt = Attempt(job, updates)
                _require_clean(job, attempt.run(measures=True))
                for target, counts in attempt.calls.items():
                    calls[target] = max(calls.get(target, 0), statistics.median(counts))
            shutil.rmtree(job.exp_dir)  # That run was stopped and resumed, so it is not clean.
            _require_clean(job, Attempt(job, None).run())
            files.write_json(folder / "calls.json", calls)
    job = CampaignJob(setup, folder, folder, root / "corpus")
    return job, files.read_json(folder / "calls.json")


def _require_clean(job: CampaignJob, findings: list[str]) -> None:
    if findings:
        raise RuntimeError(f"Without any fault: {findings}. See {job.output}")


def run_series(series: Series, root: Path, *, mounts: bool) -> dict[str, Any]:
    """Run a `series` below `root`, on a small tmpfs if `mounts`.

    Return each fault that was injected and each run's verdict. A run with findings is kept.
    """
    waiting = list(series.faults)
    result = dict[str, list[Any]](faults=[], runs=[])
    while waiting:
        folder = root / "runs" / f"{series.number:04d}-{len(result['runs'])}"
        shutil.rmtree(folder, ignore_errors=True)
        with ExitStack() as stack:
            stack.enter_context(small_disk(folder / "disk") if mounts else nullcontext())
            run = _Run(CampaignJob(series.setup, folder, folder / "disk", root / "corpus"), root)
            run.inject_faults(waiting)
            result["runs"].append(run.verdict())
            result["faults"] += run.injected
            if run.findings:
                shutil.copytree(folder / "disk", folder / "kept")
        if not run.findings:
            shutil.rmtree(folder)
    return result | {"setup": asdict(series.setup)}


class _Run:
    """One run of a series, from its first start to its end."""

    def __init__(self, job: CampaignJob, root: Path) -> None:
        self.job = job
        self.clean, self._calls = clean_run(job.setup, root)
        self.injected: list[dict[str, Any]] = []
        self.findings: list[str] = []
        self._starts = 0
        self._has_finished = False

    def inject_faults(self, waiting: list[Fault]) -> None:
        """Take faults from `waiting` until the run finishes, and at least one. Then finish it."""
        tries = 0
        while waiting and not self._has_finished and not self.findings:
            was_injected = self._try_fault(waiting[0], tries)
            tries = 0 if was_injected else tries + 1
            if tries == _MAX_TRIES or (self._has_finished and not self.injected):
                self.findings.append(f"{waiting[0]} never strikes")
            if was_injected or self.findings:
                waiting.pop(0)
        if not self._has_finished and not self.findings:
            self._start(Attempt(self.job, None))

    def verdict(self) -> dict[str, Any]:
        """Compare the finished run with the clean one, and return its entry for the results."""
        job = self.job
        clean = self.clean
        verdict = {"name": job.folder.name, "starts": self._starts, "findings": self.findings}
        if self.findings:
            return verdict
        if not job.setup.is_exact:
            promised = Level.SAME_OBJECTIVE
        elif all(job.column(key) == clean.column(key) for key in ("micro_batches", "accelerated")):
            promised = Level.BIT_IDENTICAL
        else:  # Repeated deaths in one place have changed the micro-batches, and so the dropout.
            promised = Level.SAME_UTTERANCES
        comparison = compare(job, clean, _TOLERANCE)
        if not comparison.level.reaches(promised):
            self.findings.append(
                f"{comparison.level.value} ({comparison.gaps}), not {promised.value}"
            )
        if all(each["kind"] != "damage the records" for each in self.injected):
            self._check_records(promised)
        gaps = {"loss_gap": comparison.loss_gap, "gradient_gap": comparison.gradient_gap}
        return verdict | {"promised": promised.value, "level": comparison.level.value, **gaps}

    def _check_records(self, promised: Level) -> None:
        job = self.job
        clean = self.clean
        if list(read_records(job.exp_dir / METRICS)) != job.metrics:
            self.findings.append(f"{METRICS} is not what the run has done")
        keys = ("step", "loss", "wer") if promised is Level.BIT_IDENTICAL else ("step",)
        actual = [[event[key] for key in keys] for event in job.events("validation")]
        expected = [[event[key] for key in keys] for event in clean.events("validation")]
        if actual != expected:
            self.findings.append(f"its validations are {actual}, not {expected}")

    def _try_fault(self, fault: Fault, tries: int) -> bool:
        """Start the job once. Return whether the fault could be injected."""
        job = self.job
        rng = Random(fault.seed + tries)
        if len(intact_checkpoints(job)) < _checkpoints_needed(fault):
            self._start(Attempt(job, 5))
            return False
        if "a worker" in fault.kind or "a rank" in fault.kind:
            job.workers = job.workers or 1
            job.ranks = max(job.ranks, job.setup.ranks)
        may_remove = fault.phase == "preparing" and fault.kind != "damage prepared data"
        if may_remove and rng.random() < 0.5:  # Otherwise there is little to prepare.
            shutil.rmtree(job.prepared, ignore_errors=True)
        moment = self._draw_moment(fault, rng)
        attempt = Attempt(job, 3)
        job.is_sharded = fault.kind == "kill a rank with a shard"
        with job.output.open("a") as output:
            print(f"=== {fault} at {moment}", file=output)
        self._start(attempt, moment, partial(inject, fault.kind, job, rank=moment.rank, rng=rng))
        job.is_sharded = False
        if not (attempt.effect and attempt.effect.what):
            return False
        details: dict[str, Any] = {
            "what": attempt.effect.what,
            "exit": attempt.code,
            "moment": asdict(moment),
        }
        details["went_on"] = attempt.code == 0 or (attempt.has_sent_stop and attempt.code == 75)
        self.injected.append(asdict(fault) | details | {"findings": list(self.findings)})
        return True

    def _draw_moment(self, fault: Fault, rng: Random) -> breakpoints.Moment:
        left_out: tuple[str, ...] = ()
        if "a worker" in fault.kind:
            left_out = _BEFORE_WORKERS
        elif fault.kind == "stall a rank":  # There is no rank yet while composing; a thread writes.
            left_out = (breakpoints.COMPOSING, breakpoints.WRITING)
        elif "a rank" in fault.kind:
            left_out = (breakpoints.COMPOSING,)
        target = rng.choice([x for x in breakpoints.TARGETS[fault.phase] if x not in left_out])
        rank = 0 if target in breakpoints.ON_RANK_0 else rng.randrange(self.job.ranks)
        visit = rng.randint(1, {"training": 5, "saving": 2, "pruning": 2}.get(fault.phase, 1))
        return breakpoints.Moment(target, rank, visit, 1 + int(rng.random() * self._calls[target]))

    def _start(self, attempt: Attempt, *fault: Any) -> None:
        self.job.folder.mkdir(parents=True, exist_ok=True)
        self._starts += 1
        self.findings += attempt.run(*fault)
        self._has_finished = attempt.code == 0
        expected = self.clean.column("utterances")
        wrong_steps = [
            x["step"] for x in attempt.lines if x["utterances"] != expected[x["step"] - 1]
        ]
        if wrong_steps:
            self.findings.append(f"steps {wrong_steps} have had other utterances")


def _checkpoints_needed(fault: Fault) -> int:
    """Return how many checkpoints the run must have before `fault` makes sense.

    For example, a run that has saved nothing may rightly begin without audio that is missing.
    """
    if fault.kind == "damage a checkpoint" or fault.phase == "pruning":
        return 2
    is_early = fault.phase in ("start-up", "preparing")
    needs_history = fault.kind == "audio vanishes" or fault.kind.startswith("damage")
    return 1 if fault.phase == "resuming" or (is_early and needs_history) else 0
