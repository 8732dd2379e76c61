"""How one job compares with a reference, and the level of exactness that this amounts to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from asr_core.drill.jobs import Job


class Level(Enum):
    """From the best to the worst."""

    BIT_IDENTICAL = "bit-identical"
    SAME_OBJECTIVE = "same objective"
    SAME_UTTERANCES = "same utterances"  # all that shows where dropout masks differ
    REPORTED_DEVIATION = "reported deviation"
    DIFFERENT = "different"

    def reaches(self, promised: "Level") -> bool:
        return list(Level).index(self) <= list(Level).index(promised)


class Tolerance(NamedTuple):
    """Relative gaps that count as rounding. The defaults suit fp32."""

    loss: float = 1e-4
    gradient: float = 1e-4


@dataclass(frozen=True)
class Comparison:
    same_utterances: bool  # the same updates, each with the same utterances
    all_reported: bool  # or the same but for some that `events.jsonl` names as set aside
    bit_identical: bool  # all losses, and all tensor files of the newest checkpoint
    loss_gap: float  # the largest relative one, over the updates that both have made
    gradient_gap: float  # likewise, of the reduced gradients and of their norms
    tolerance: Tolerance

    @property
    def level(self) -> Level:
        if not self.same_utterances:
            return Level.REPORTED_DEVIATION if self.all_reported else Level.DIFFERENT
        if self.bit_identical:
            return Level.BIT_IDENTICAL
        if self.loss_gap <= self.tolerance.loss and self.gradient_gap <= self.tolerance.gradient:
            return Level.SAME_OBJECTIVE
        return Level.SAME_UTTERANCES

    @property
    def gaps(self) -> str:
        return f"losses within {self.loss_gap:.0e}, gradients within {self.gradient_gap:.0e}"


def compare(job: Job, reference: Job, tolerance: Tolerance | None = None) -> Comparison:
    """Weights say little unless they are identical: Adam magnifies rounding, and hides a factor."""
    ours, theirs = job.gradients(), reference.gradients()
    gaps = [relative_gap(ours[step], theirs[step]) for step in ours.keys() & theirs.keys()]
    same_losses = job.column("loss") == reference.column("loss")
    return Comparison(
        same_utterances=bool(job.metrics) and _utterances(job) == _utterances(reference),
        all_reported=_all_reported(job, reference),
        bit_identical=same_losses and same_tensors(job, reference),
        loss_gap=column_gap(job, reference, "loss"),
        gradient_gap=max([column_gap(job, reference, "grad_norm"), *gaps]),
        tolerance=tolerance or Tolerance(),
    )


def column_gap(job: Job, reference: Job, key: str) -> float:
    """The largest relative one, over the updates that both have made; infinite without any."""
    ours, theirs = ({x["step"]: x[key] for x in each.metrics} for each in (job, reference))
    steps = ours.keys() & theirs.keys()
    return max((_ratio(abs(ours[n] - theirs[n]), abs(theirs[n])) for n in steps), default=math.inf)


def relative_gap(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """Of two vectors that are given in pieces."""
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return math.inf
    gap = sum(float((a.double() - b).square().sum()) for a, b in zip(ours, theirs, strict=True))
    return math.sqrt(_ratio(gap, sum(float(each.double().square().sum()) for each in theirs)))


def _ratio(gap: float, size: float) -> float:
    if not gap:
        return 0.0
    return gap / size if size and not math.isnan(gap / size) else math.inf


def _utterances(job: Job) -> list[tuple[int, list[str]]]:
    return [(line["step"], line["utterances"]) for line in job.metrics]


def _all_reported(job: Job, reference: Job) -> bool:
    """An update that has lost all its utterances is no step, so the later ones move up."""
    named = {each["utterance"] for run in (job, reference) for each in run.events("set_aside")}

    def others(run: Job) -> list[list[str]]:
        kept = ([name for name in x if name not in named] for x in run.column("utterances"))
        return list(filter(None, kept))

    ours, theirs = others(job), others(reference)
    if job.column("step") == reference.column("step"):  # then it has gone further in the plan
        ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
    return bool(ours) and ours == theirs


def same_tensors(job: Job, reference: Job) -> bool:
    def same(name: str) -> bool:
        ours, theirs = job.tensors(name), reference.tensors(name)
        return ours.keys() == theirs.keys() and all(_same_bits(ours[k], theirs[k]) for k in ours)

    names = job.tensor_files
    return bool(names) and names == reference.tensor_files and all(map(same, names))


def _same_bits(ours: Tensor, theirs: Tensor) -> bool:
    """Unlike `equal`, this takes a NaN for itself."""
    is_alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return is_alike and torch.equal(*(x.flatten().view(torch.uint8) for x in (ours, theirs)))
