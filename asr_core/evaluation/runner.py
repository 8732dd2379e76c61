"""Running a model over a whole set, on all ranks.

No utterance is left out of the result, but for unreadable ones in an automatic dev split.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from asr_core.batching.batcher import Batcher
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item, items_at
from asr_core.data.manifest import about
from asr_core.distributed.group import Group
from asr_core.losses.tally import Sums
from asr_core.models.base import SpeechModel
from asr_core.optim.precision import autocast
from asr_core.run.crashes import CrashLog
from asr_core.run.history import VALIDATION
from asr_core.run.incidents import Incident
from asr_core.scoring.alignment import Transcript

Compute = Callable[[Examples], tuple[Sequence[Any], Sums]]  # an output for each utterance


class Prediction(NamedTuple):
    """What the manifest says of an utterance, and what the model has made of it."""

    id: str
    text: str
    speaker: str | None
    language: str | None
    columns: dict[str, Any]
    output: Any  # None if there is a `problem`
    problem: str | None = None  # why the utterance could not be run

    def transcript(self, hypothesis: str | None) -> Transcript:
        return Transcript(self.id, self.text, hypothesis or "", self.problem, self.speaker)


@contextmanager
def evaluating(
    model: SpeechModel, step: int, precision: str, device: torch.device
) -> Iterator[None]:
    if model.training:
        model.eval()
    model.set_step(step)
    with torch.no_grad(), autocast(precision, device):
        yield


def run_set(
    compute: Compute, batcher: Batcher, activity: str, *, group: Group, crashes: CrashLog
) -> tuple[list[Prediction], Sums]:
    """The predictions by id, and the sums over all ranks. `activity` names the work in reports."""
    parts = group.gather_from(lambda: _Pass(compute, batcher, activity).run_share(crashes))
    predictions = [each for some, _ in parts for each in some]
    manifest = batcher.loader.manifest
    for name, details in () if manifest.is_drawn else manifest.unreadable.items():
        said = details.get("where", {})
        known = details["text"], said.get("speaker"), said.get("language"), said.get("columns", {})
        predictions.append(Prediction(name, *known, None, details["reason"]))
    return sorted(predictions, key=lambda each: each.id), Sums.of(sums for _, sums in parts)


def not_decoded(predictions: list[Prediction]) -> list[Incident]:
    return [
        {
            "event": "not_decoded",
            "utterance": each.id,
            "message": f"{each.id} counts as errors: {each.problem}",
        }
        for each in predictions
        if each.problem
    ]


class _Pass:
    """One rank's way through its share."""

    def __init__(self, compute: Compute, batcher: Batcher, activity: str) -> None:
        self._compute, self._batcher, self._activity = compute, batcher, activity
        self._predictions: list[Prediction] = []
        self._sums = Sums()
        self.phase, self.is_full_size = "loading", True

    def run_share(self, crashes: CrashLog) -> tuple[list[Prediction], Sums]:
        batcher, loader = self._batcher, self._batcher.loader
        count = len(loader.manifest)
        share = loader.share(
            items_at(loader.manifest, np.arange(count), np.ones(count)), VALIDATION
        )
        crashes.enter(VALIDATION)
        parts = deque(map(share.part, batcher.micro_batches(share.items)))
        loader.read_ahead(map(share.part, [part.items for part in parts]))
        while parts:  # each is dropped, with its features, once it is done
            parts[0].take_head_start()
            batcher.run(parts.popleft(), self)
        batcher.end_evaluation(share.items)
        crashes.note()
        lost = [
            self._prediction(item, None, each.reason)
            for item, each in share.set_aside.items()
            if not (loader.manifest.is_drawn and each.cause == "unreadable")
        ]
        return self._predictions + lost, self._sums

    def run(self, items: list[Item], examples: Examples) -> None:
        self.phase = self._activity
        outputs, sums = self._compute(examples)
        predictions = list(map(self._prediction, items, outputs))
        self._sums = Sums.of([self._sums, sums])
        self._predictions += predictions

    def roll_back(self) -> bool:
        return False  # `run` keeps nothing until it has succeeded

    def _prediction(self, item: Item, output: Any, problem: str | None = None) -> Prediction:
        entry = self._batcher.loader.manifest.entry(item.row)
        return Prediction(entry["id"], *about(entry), output, problem)
