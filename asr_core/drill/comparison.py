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
    """The levels of exactness, from the best to the worst."""

    BIT_IDENTICAL = "bit-identical"
    SAME_OBJECTIVE = "same objective"
    SAME_UTTERANCES = "same utterances"  # No more can be shown where dropout masks differ.
    REPORTED_DEVIATION = "reported deviation"
    DIFFERENT = "different"

    def reaches(self, promised: "Level") -> bool:
        """Return whether this level is at least as good as `promised`."""
        return list(Level).index(self) <= list(Level).index(promised)


class Tolerance(NamedTuple):
    """The relative gaps that count as rounding. The defaults suit fp32."""

    loss: float = 1e-4
    gradient: float = 1e-4


@dataclass(frozen=True)
class Comparison:
    """How a job differs from its reference.

    Attributes:
        same_utterances: Both made the same updates, each with the same utterances.
        all_reported: The updates differ at most by utterances that `events.jsonl` names.
        bit_identical: All losses, and all tensors of the newest checkpoints, are identical.
        loss_gap: The largest relative gap of the loss, over the updates that both have made.
        gradient_gap: The same for the reduced gradients and their norms.
        tolerance: The gaps that count as rounding.
    """

    same_utterances: bool
    all_reported: bool
    bit_identical: bool
    loss_gap: float
    gradient_gap: float
    tolerance: Tolerance

    @property
    def level(self) -> Level:
        """The best level of exactness that the job has reached."""
        if not self.same_utterances:
            return Level.REPORTED_DEVIATION if self.all_reported else Level.DIFFERENT
        if self.bit_identical:
            return Level.BIT_IDENTICAL
        if self.loss_gap <= self.tolerance.loss and self.gradient_gap <= self.tolerance.gradient:
            return Level.SAME_OBJECTIVE
        return Level.SAME_UTTERANCES

    @property
    def gaps(self) -> str:
        """The two gaps, in words for a report."""
        return f"losses within {self.loss_gap:.0e}, gradients within {self.gradient_gap:.0e}"


def compare(job: Job, reference: Job, tolerance: Tolerance | None = None) -> Comparison:
    """Compare `job` with `reference`, taking gaps within `tolerance` for rounding.

    Weights count only if they are identical. Otherwise they say little, since Adam magnifies
    rounding errors and hides a constant factor, so the gradients are compared instead.
    """
    gradients = job.gradients()
    expected = reference.gradients()
    gaps = [relative_gap(gradients[n], expected[n]) for n in gradients.keys() & expected.keys()]
    same_losses = job.column("loss") == reference.column("loss")
    return Comparison(
        same_utterances=bool(job.metrics) and _utterances(job) == _utterances(reference),
        all_reported=_differs_only_as_reported(job, reference),
        bit_identical=same_losses and same_tensors(job, reference),
        loss_gap=column_gap(job, reference, "loss"),
        gradient_gap=max([column_gap(job, reference, "grad_norm"), *gaps]),
        tolerance=tolerance or Tolerance(),
    )


def column_gap(job: Job, reference: Job, key: str) -> float:
    """Return the largest relative gap between `job` and `reference` in the metric `key`.

    Only updates that both have made count. If there is none, the gap is infinite.
    """
    values = job.by_step(key)
    expected = reference.by_step(key)
    steps = values.keys() & expected.keys()
    gaps = (_ratio(abs(values[step] - expected[step]), abs(expected[step])) for step in steps)
    return max(gaps, default=math.inf)


def relative_gap(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return |`actual` - `expected`| / |`expected`| in the L2 norm, for vectors given in pieces."""
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return math.inf
    gap = sum(float((a.double() - b).square().sum()) for a, b in zip(actual, expected, strict=True))
    size = sum(float(each.double().square().sum()) for each in expected)
    return math.sqrt(_ratio(gap, size))


def same_tensors(job: Job, reference: Job) -> bool:
    """Return whether the newest checkpoints of `job` and `reference` have identical tensors."""
    if not job.tensor_files or job.tensor_files != reference.tensor_files:
        return False
    for name in job.tensor_files:
        tensors = job.tensors(name)
        expected = reference.tensors(name)
        if tensors.keys() != expected.keys():
            return False
        if not all(_same_bits(tensors[key], expected[key]) for key in tensors):
            return False
    return True


def _same_bits(a: Tensor, b: Tensor) -> bool:
    """Compare the bytes, so that a NaN equals itself."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def _ratio(gap: float, size: float) -> float:
    if not gap:
        return 0.0
    if not size or math.isnan(gap / size):
        return math.inf
    return gap / size


def _utterances(job: Job) -> list[tuple[int, list[str]]]:
    return [(line["step"], line["utterances"]) for line in job.metrics]


def _differs_only_as_reported(job: Job, reference: Job) -> bool:
    """Return whether the updates are the same but for utterances that were set aside by name."""
    reported = {each["utterance"] for each in job.events("set_aside")}
    reported |= {each["utterance"] for each in reference.events("set_aside")}

    def remaining_updates(run: Job) -> list[list[str]]:
        updates = []
        for names in run.column("utterances"):
            remaining = [name for name in names if name not in reported]
            if remaining:  # An update that loses all utterances is no step, so later ones move up.
                updates.append(remaining)
        return updates

    updates = remaining_updates(job)
    expected = remaining_updates(reference)
    if job.column("step") == reference.column("step"):
        # With as many steps, the run that lost updates has gone further in the plan.
        length = min(len(updates), len(expected))
        updates = updates[:length]
        expected = expected[:length]
    return bool(updates) and updates == expected
