"""Where a run first departs from its reference, and what that says of the cause.

Each stage of an update is made from those before it. So the first that differs, while all before
it are the same, is where the fault lies.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from asr_core.drill.comparison import Tolerance, column_gap, relative_gap
from asr_core.drill.examination import KEEP_NO_STATE
from asr_core.drill.probed_job import ProbedJob

_NUMERIC = ("weights", "state", "outputs", "loss", "gradient", "move")
_TIMES_THE_SPREAD = 10
_LEAST_SPREAD = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 1e-2}
_SEED_IT = "Draw from the global generators of Python, NumPy or torch, which the trainer seeds."


class _Stage(NamedTuple):
    culprit: str
    evidence: str


_STAGES = {
    "utterances": _Stage("the list of utterances", "the update had other utterances"),
    "features": _Stage("the augmentation", "the same utterance had other features"),
    "weights": _Stage("code that changes the weights", "the weights differed"),
    "state": _Stage("what changes `trainer.state`", "that state differed, but not the weights"),
    "outputs": _Stage("the model", "the same features and weights gave another output"),
    "loss": _Stage("the loss", "the same output of the model gave another loss"),
    "gradient": _Stage("the backward pass", "the same loss gave another gradient"),
    "move": _Stage("the optimizer or its schedule", "the same gradient gave another step"),
}


class Departure(NamedTuple):
    step: int
    stage: str

    def between_clean_runs(self) -> str:
        if self.stage == "utterances":
            return self._cause("is in no fixed order", "Sort it.")
        return self._cause("draws unseeded random numbers", _SEED_IT)

    def after_a_fault(self) -> str:
        """Two clean runs are alike, so it is not by chance."""
        if self.stage == "utterances":
            return self._cause("has changed", "`events.jsonl` names any that were set aside.")
        if self.stage == "features":
            return self._cause("keeps state, such as a generator of its own", _SEED_IT)
        if self.stage == "move":
            remedy = "Keep it in the optimizer's `state`. Make a schedule a function of the step."
            return self._cause("keeps state that no checkpoint holds", remedy)
        return self._cause("keeps state that no checkpoint holds", KEEP_NO_STATE)

    def _cause(self, fault: str, remedy: str) -> str:
        culprit, evidence = _STAGES[self.stage]
        return (
            f"{culprit[0].upper()}{culprit[1:]} {fault}: at step {self.step} {evidence}. {remedy}"
        )


class Spread:
    """How far each stage may be from a clean run's. Without `twins`, not at all."""

    def __init__(self, twins: tuple[ProbedJob, ProbedJob] | None = None) -> None:
        self._most = dict.fromkeys(_NUMERIC, 0.0)
        self._first_step, self._least = None, 0.0
        if twins:
            self._least = _LEAST_SPREAD[twins[0].notes.last("start")["precision"]]
            self._first_step = twins[0].metrics[0]["step"]
            gaps = [*_gaps(*twins), (0, "gradient", column_gap(*twins, "grad_norm"))]
            for stage in _NUMERIC:
                spread = max((gap for _, where, gap in gaps if where == stage), default=0)
                self._most[stage] = max(_TIMES_THE_SPREAD * spread, self._least)

    def most(self, step: int, stage: str) -> float:
        # Until the first step there is only rounding, and twins that differ by more set no measure.
        if step == self._first_step and stage != "move":
            return self._least
        return self._most[stage]

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self._most["loss"], self._most["gradient"])


def first_departure(
    job: ProbedJob, reference: ProbedJob, spread: Spread | None
) -> Departure | None:
    """Without a `spread`, only the data is compared."""
    ours, theirs = ({x["step"]: x["utterances"] for x in run.metrics} for run in (job, reference))
    found = [Departure(n, "utterances") for n in ours | theirs if ours.get(n) != theirs.get(n)]
    known = reference.notes.features()
    for key, checksum in job.notes.features().items():
        if known.get(key, checksum) != checksum:
            found.append(Departure(key[0], "features"))
    for step, stage, gap in _gaps(job, reference) if spread else ():
        if spread and gap > spread.most(step, stage):
            found.append(Departure(step, stage))
    return min(found, key=lambda x: (x.step, list(_STAGES).index(x.stage)), default=None)


def _gaps(job: ProbedJob, reference: ProbedJob) -> Iterator[tuple[int, str, float]]:
    ours, theirs = _sketches(job), _sketches(reference)
    for key in ours.keys() & theirs.keys():
        pair = ([torch.tensor(each[key], dtype=torch.float64)] for each in (ours, theirs))
        yield key[0], key[1], relative_gap(*pair)


def _sketches(job: ProbedJob) -> dict[tuple[int, str, str], Any]:
    """By step, stage and, for the model's outputs, micro-batch."""
    found = {(line["step"], "loss", ""): line["loss"] for line in job.metrics}
    for step, note in job.notes.updates().items():
        found |= {(step, x, ""): note[x] for x in ("weights", "state", "gradient", "move")}
        found |= {(step, "outputs", batch): x for batch, x in note["outputs"].items()}
    return found
