"""Finding where a run first diverges from its reference, and the likely cause.

Each stage of an update is computed from those before it. So the fault lies in the first stage that
differs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from asr_core.drill.comparison import Tolerance, column_gap, relative_gap
from asr_core.drill.diagnosis import STATE_REMEDY
from asr_core.drill.probed_job import ProbedJob

_NUMERIC_STAGES = ("weights", "state", "outputs", "loss", "gradient", "move")
_SPREAD_FACTOR = 10
_ROUNDING_GAP = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 1e-2}
_SEED_REMEDY = "Draw from the global generators of Python, NumPy or torch, which the trainer seeds."


class _Stage(NamedTuple):
    culprit: str
    evidence: str


# The stages are in the order of an update.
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


class Divergence(NamedTuple):
    """The step, and the stage of its update, at which two runs first differ."""

    step: int
    stage: str

    def explain_between_clean_runs(self) -> str:
        """Return the likely cause and its remedy, for two runs that had no fault."""
        if self.stage == "utterances":
            return self._describe("is in no fixed order", "Sort it.")
        return self._describe("draws unseeded random numbers", _SEED_REMEDY)

    def explain_after_fault(self) -> str:
        """Return the likely cause and its remedy, given that two clean runs are alike."""
        if self.stage == "utterances":
            return self._describe("has changed", "`events.jsonl` names any that were set aside.")
        if self.stage == "features":
            return self._describe("keeps state, such as a generator of its own", _SEED_REMEDY)
        if self.stage == "move":
            remedy = "Keep it in the optimizer's `state`. Make a schedule a function of the step."
            return self._describe("keeps state that no checkpoint holds", remedy)
        return self._describe("keeps state that no checkpoint holds", STATE_REMEDY)

    def _describe(self, fault: str, remedy: str) -> str:
        culprit, evidence = _STAGES[self.stage]
        subject = culprit[0].upper() + culprit[1:]
        return f"{subject} {fault}: at step {self.step} {evidence}. {remedy}"


class Spread:
    """The relative gap from a clean run that each stage of an update is allowed.

    Args:
        clean_runs: Two clean runs on a device that is not deterministic, whose own gaps set the
            scale. Without them, no gap is allowed.
    """

    def __init__(self, clean_runs: tuple[ProbedJob, ProbedJob] | None = None) -> None:
        self._max_gaps = dict.fromkeys(_NUMERIC_STAGES, 0.0)
        self._first_step = None
        self._rounding_gap = 0.0
        if not clean_runs:
            return
        first, second = clean_runs
        self._rounding_gap = _ROUNDING_GAP[first.log.last("start")["precision"]]
        self._first_step = first.metrics[0]["step"]
        gaps = [*_gaps(first, second), (0, "gradient", column_gap(first, second, "grad_norm"))]
        for stage in _NUMERIC_STAGES:
            spread = max((gap for _, gap_stage, gap in gaps if gap_stage == stage), default=0)
            self._max_gaps[stage] = max(_SPREAD_FACTOR * spread, self._rounding_gap)

    def max_gap(self, step: int, stage: str) -> float:
        """Return the relative gap that is allowed in `stage` of the update `step`."""
        # Before the first optimizer step only rounding can differ, whatever the clean runs show.
        if step == self._first_step and stage != "move":
            return self._rounding_gap
        return self._max_gaps[stage]

    @property
    def tolerance(self) -> Tolerance:
        """The allowed gaps of the loss and the gradient, for `compare`."""
        return Tolerance(self._max_gaps["loss"], self._max_gaps["gradient"])


def first_divergence(
    job: ProbedJob, reference: ProbedJob, spread: Spread | None
) -> Divergence | None:
    """Find the first step and stage at which `job` differs from `reference` by over `spread`.

    Without a spread, only the utterances and their features are compared.
    """
    divergences = []
    utterances = job.by_step("utterances")
    expected = reference.by_step("utterances")
    for step in utterances.keys() | expected.keys():
        if utterances.get(step) != expected.get(step):
            divergences.append(Divergence(step, "utterances"))
    checksums = reference.log.features()
    for (step, name), checksum in job.log.features().items():
        if checksums.get((step, name), checksum) != checksum:
            divergences.append(Divergence(step, "features"))
    if spread:
        for step, stage, gap in _gaps(job, reference):
            if gap > spread.max_gap(step, stage):
                divergences.append(Divergence(step, stage))
    return min(divergences, key=lambda x: (x.step, list(_STAGES).index(x.stage)), default=None)


def _gaps(job: ProbedJob, reference: ProbedJob) -> Iterator[tuple[int, str, float]]:
    """Yield the step, the stage and the relative gap of each sketch that both runs have."""
    sketches = _read_sketches(job)
    expected = _read_sketches(reference)
    for key in sketches.keys() & expected.keys():
        step, stage, _ = key
        yield step, stage, relative_gap([sketches[key]], [expected[key]])


def _read_sketches(job: ProbedJob) -> dict[tuple[int, str, str], torch.Tensor]:
    """Return the sketches by step, stage and, for the model's outputs, micro-batch."""
    values = {(step, "loss", ""): loss for step, loss in job.by_step("loss").items()}
    for step, record in job.log.updates().items():
        for stage in ("weights", "state", "gradient", "move"):
            values[step, stage, ""] = record[stage]
        for batch, output in record["outputs"].items():
            values[step, "outputs", batch] = output
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in values.items()}
