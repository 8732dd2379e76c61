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
from tests.campaign import trap
from tests.campaign.deck import Fault, Series, Setup
from tests.campaign.faults import strike, whole_checkpoints
from tests.campaign.job import CampaignJob
from tests.campaign.slot import Slot
from tools.campaign.job import small_disk

_MOST_TRIES = 6
# Over a whole run, rounding now and then puts one of a small model's ReLUs on the other side of 0.
_TOLERANCE = Tolerance(loss=1e-4, gradient=1e-2)
_BEFORE_THE_WORKERS = (trap.COMPOSING, trap.CLAIMING, trap.ASSEMBLING, trap.FINDING)


def clean_run(setup: Setup, root: Path) -> tuple[CampaignJob, dict[str, float]]:
    """That of a setup, made once, and how many calls each of the phases' functions makes."""
    folder = root / "clean" / str(setup)
    folder.parent.mkdir(exist_ok=True)
    with files.lock_beside(folder):
        if not (folder / "calls.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            job, calls = CampaignJob(setup, folder, folder, root / "corpus"), dict[str, float]()
            job.overrides.append("distributed.timeout_seconds=120")  # counting calls is slow
            for updates in (2, 5):
                slot = Slot(job, updates)
                if findings := slot.run(measures=True):
                    raise RuntimeError(f"Without any fault: {findings}. See {job.output}")
                for target, counts in slot.calls.items():  # a first start or a resume makes more
                    calls[target] = max(calls.get(target, 0), statistics.median(counts))
            shutil.rmtree(job.exp_dir)  # that one has been stopped and resumed
            if findings := Slot(job, None).run():
                raise RuntimeError(f"Without any fault: {findings}. See {job.output}")
            files.write_json(folder / "calls.json", calls)
    return CampaignJob(setup, folder, folder, root / "corpus"), files.read_json(
        folder / "calls.json"
    )


def play(series: Series, root: Path, *, mounts: bool) -> dict[str, Any]:
    """Each fault that has struck, and each run's verdict. A run that has not held is kept."""
    waiting, result = list(series.faults), dict[str, list[Any]](faults=[], runs=[])
    while waiting:
        folder = root / "runs" / f"{series.number:04d}-{len(result['runs'])}"
        shutil.rmtree(folder, ignore_errors=True)
        with ExitStack() as stack:
            stack.enter_context(small_disk(folder / "disk") if mounts else nullcontext())
            run = _Run(CampaignJob(series.setup, folder, folder / "disk", root / "corpus"), root)
            run.take(waiting)
            result["runs"].append(run.verdict())
            result["faults"] += run.struck
            if run.findings:
                shutil.copytree(folder / "disk", folder / "kept")
        if not run.findings:
            shutil.rmtree(folder)
    return result | {"setup": asdict(series.setup)}


class _Run:
    def __init__(self, job: CampaignJob, root: Path) -> None:
        self.job, (self.clean, self._calls) = job, clean_run(job.setup, root)
        self.struck: list[dict[str, Any]] = []
        self.findings: list[str] = []
        self._starts, self._has_finished = 0, False

    def take(self, waiting: list[Fault]) -> None:
        """As many as strike before the run finishes, and one at least."""
        tries = 0
        while waiting and not self._has_finished and not self.findings:
            has_struck = self._try(waiting[0], tries)
            tries = 0 if has_struck else tries + 1
            if tries == _MOST_TRIES or (self._has_finished and not self.struck):
                self.findings.append(f"{waiting[0]} never strikes")
            if has_struck or self.findings:
                waiting.pop(0)
        if not self._has_finished and not self.findings:
            self._start(Slot(self.job, None))

    def verdict(self) -> dict[str, Any]:
        job, clean = self.job, self.clean
        verdict = {"name": job.folder.name, "starts": self._starts, "findings": self.findings}
        if self.findings:
            return verdict
        same_pieces = all(
            job.column(k) == clean.column(k) for k in ("micro_batches", "accelerated")
        )
        promised = Level.SAME_OBJECTIVE
        if job.setup.is_exact:  # unless deaths in one place have changed the pieces, and so dropout
            promised = Level.BIT_IDENTICAL if same_pieces else Level.SAME_UTTERANCES
        comparison = compare(job, clean, _TOLERANCE)
        if not comparison.level.reaches(promised):
            self.findings.append(
                f"{comparison.level.value} ({comparison.gaps}), not {promised.value}"
            )
        if all(each["kind"] != "damage the records" for each in self.struck):
            self._check_records(promised)
        gaps = {"loss_gap": comparison.loss_gap, "gradient_gap": comparison.gradient_gap}
        return verdict | {"promised": promised.value, "level": comparison.level.value, **gaps}

    def _check_records(self, promised: Level) -> None:
        job, clean = self.job, self.clean
        if list(read_records(job.exp_dir / METRICS)) != job.metrics:
            self.findings.append(f"{METRICS} is not what the run has done")
        keys = ("step", "loss", "wer") if promised is Level.BIT_IDENTICAL else ("step",)
        ours, theirs = (
            [[x[k] for k in keys] for x in y.events("validation")] for y in (job, clean)
        )
        if ours != theirs:
            self.findings.append(f"its validations are {ours}, not {theirs}")

    def _try(self, fault: Fault, tries: int) -> bool:
        job, draw = self.job, Random(fault.seed + tries)
        if len(whole_checkpoints(job)) < _checkpoints_needed(fault):
            self._start(Slot(job, 5))
            return False
        if "a worker" in fault.kind or "a rank" in fault.kind:
            job.workers, job.ranks = job.workers or 1, max(job.ranks, job.setup.ranks)
        if (
            fault.phase == "preparing"
            and fault.kind != "damage prepared data"
            and draw.random() < 0.5
        ):
            shutil.rmtree(job.prepared, ignore_errors=True)  # or there is little to prepare
        moment, slot = self._moment(fault, draw), Slot(job, 3)
        with job.output.open("a") as output:
            print(f"=== {fault} at {moment}", file=output)
        self._start(slot, moment, partial(strike, fault.kind, job, draw=draw))
        if not (slot.effect and slot.effect.what):
            return False
        details: dict[str, Any] = {
            "what": slot.effect.what,
            "exit": slot.code,
            "moment": asdict(moment),
        }
        details["went_on"] = slot.code == 0 or (slot.has_sent_stop and slot.code == 75)
        self.struck.append(asdict(fault) | details | {"findings": list(self.findings)})
        return True

    def _moment(self, fault: Fault, draw: Random) -> trap.Moment:
        left_out: tuple[str, ...] = ()
        if "a worker" in fault.kind:
            left_out = _BEFORE_THE_WORKERS
        elif "a rank" in fault.kind:  # the first is no rank yet, and the second is a thread
            left_out = (trap.COMPOSING, *([trap.WRITING] if fault.kind == "stall a rank" else []))
        target = draw.choice([x for x in trap.TARGETS[fault.phase] if x not in left_out])
        rank = 0 if target in trap.ON_RANK_0 else draw.randrange(self.job.ranks)
        visit = draw.randint(1, {"training": 5, "saving": 2, "pruning": 2}.get(fault.phase, 1))
        return trap.Moment(target, rank, visit, 1 + int(draw.random() * self._calls[target]))

    def _start(self, slot: Slot, *fault: Any) -> None:
        self.job.folder.mkdir(parents=True, exist_ok=True)
        self._starts += 1
        self.findings += slot.run(*fault)
        self._has_finished = slot.code == 0
        expected = self.clean.column("utterances")
        if odd := [x["step"] for x in slot.lines if x["utterances"] != expected[x["step"] - 1]]:
            self.findings.append(f"steps {odd} have had other utterances")


def _checkpoints_needed(fault: Fault) -> int:
    """A run that has saved nothing may rightly begin on a set without the audio that is away."""
    if fault.kind == "damage a checkpoint" or fault.phase == "pruning":
        return 2
    is_early = fault.phase in ("start-up", "preparing")
    needs_a_past = fault.kind == "audio vanishes" or fault.kind.startswith("damage")
    return int(fault.phase == "resuming" or (is_early and needs_a_past))
