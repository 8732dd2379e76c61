"""Running a model over a whole set, on all ranks.

Every utterance gets a prediction, except for unreadable ones in an automatic dev split.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from asr_core.batching.batcher import Batcher
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item, items_at
from asr_core.data.manifest import Manifest, get_utterance_info
from asr_core.distributed.group import Group
from asr_core.losses.tally import Sums
from asr_core.models.base import SpeechModel
from asr_core.optim.precision import autocast
from asr_core.run.crashes import CrashLog
from asr_core.run.history import VALIDATION
from asr_core.run.incidents import Incident
from asr_core.scoring.alignment import Transcript
from asr_core.scoring.rates import Rate, choose_rate

# Maps a micro-batch to an output for each utterance, and to its summed losses and metrics.
Compute = Callable[[Examples], tuple[Sequence[Any], Sums]]


class Prediction(NamedTuple):
    """An utterance's entry in the manifest, with the model's output for it.

    Attributes:
        id: The utterance's id.
        text: Its normalised reference transcript.
        speaker: Its speaker, if that is known.
        language: Its language, if that is known.
        columns: The manifest's other columns.
        output: What the model has given for it, or None if there is a `problem`.
        problem: Why the utterance could not be run, if it could not.
    """

    id: str
    text: str
    speaker: str | None
    language: str | None
    columns: dict[str, Any]
    output: Any
    problem: str | None = None

    def transcript(self, hypothesis: str | None) -> Transcript:
        """Pair the reference with `hypothesis` for scoring. None counts as empty."""
        return Transcript(self.id, self.text, hypothesis or "", self.problem, self.speaker)


def choose_rate_for_sets(*sets: Manifest) -> Rate:
    """Return the error rate (WER, CER or MER) that suits the texts of `sets`."""
    return choose_rate(chain.from_iterable(each.sample_texts() for each in sets))


@contextmanager
def evaluating(
    model: SpeechModel, step: int, precision: str, device: torch.device
) -> Iterator[None]:
    """Put a model in eval mode, and run the block without gradients.

    Args:
        model: The model, which stays in eval mode afterwards.
        step: The training step that the model is told.
        precision: The precision for autocast: "fp32", "bf16" or "fp16".
        device: The model's device.
    """
    if model.training:
        model.eval()
    model.set_step(step)
    with torch.no_grad(), autocast(precision, device):
        yield


def run_set(
    compute: Compute, batcher: Batcher, activity: str, *, group: Group, crashes: CrashLog
) -> tuple[list[Prediction], Sums]:
    """Run a whole set on all ranks together.

    Args:
        compute: Processes one micro-batch. It may be called again after running out of memory.
        batcher: Reads the set, and cuts it into micro-batches that fit.
        activity: Names the work in incidents, such as "validation".
        group: The ranks.
        crashes: Records what is running, in case the process dies.

    Returns:
        All ranks' predictions, sorted by id, and their summed losses and metrics.
    """
    by_rank = group.run_and_gather(
        lambda: _EvaluationPass(compute, batcher, activity).run_share(crashes)
    )
    predictions = [each for share, _ in by_rank for each in share]
    manifest = batcher.loader.manifest
    if not manifest.is_drawn:
        predictions += [_unreadable(name, details) for name, details in manifest.unreadable.items()]
    predictions.sort(key=lambda each: each.id)
    return predictions, Sums.combine(sums for _, sums in by_rank)


def _unreadable(name: str, details: dict[str, Any]) -> Prediction:
    """Return the prediction for an utterance that preparation could not read."""
    row = details.get("where", {})
    return Prediction(
        id=name,
        text=details["text"],
        speaker=row.get("speaker"),
        language=row.get("language"),
        columns=row.get("columns", {}),
        output=None,
        problem=details["reason"],
    )


def undecoded_incidents(predictions: list[Prediction]) -> list[Incident]:
    """Return an incident for each of `predictions` that could not be run."""
    return [
        {
            "event": "not_decoded",
            "utterance": each.id,
            "message": f"{each.id} counts as errors: {each.problem}",
        }
        for each in predictions
        if each.problem
    ]


class _EvaluationPass:
    """One rank's pass over its share of a set, as work for a batcher."""

    def __init__(self, compute: Compute, batcher: Batcher, activity: str) -> None:
        self._compute = compute
        self._batcher = batcher
        self._activity = activity
        self._predictions: list[Prediction] = []
        self._sums = Sums()
        self.phase = "loading"
        self.is_full_size = True

    def run_share(self, crashes: CrashLog) -> tuple[list[Prediction], Sums]:
        batcher = self._batcher
        loader = self._batcher.loader
        count = len(loader.manifest)
        items = items_at(loader.manifest, np.arange(count), np.ones(count))
        share = loader.share(items, VALIDATION)
        crashes.enter(VALIDATION)
        parts = deque(map(share.subset, batcher.micro_batches(share.items)))
        loader.read_ahead(map(share.subset, [part.items for part in parts]))
        while parts:  # Each part is dropped once it is done, which frees its features.
            parts[0].take_prefetched()
            batcher.run(parts.popleft(), self)
        batcher.end_evaluation(share.items)
        crashes.record_micro_batch()
        failed = [
            self._prediction(item, None, each.reason)
            for item, each in share.set_aside.items()
            if not (loader.manifest.is_drawn and each.cause == "unreadable")
        ]
        return self._predictions + failed, self._sums

    def run(self, items: list[Item], examples: Examples) -> None:
        self.phase = self._activity
        outputs, sums = self._compute(examples)
        predictions = list(map(self._prediction, items, outputs))
        self._sums = Sums.combine([self._sums, sums])
        self._predictions += predictions

    def roll_back(self) -> bool:
        return False  # `run` stores nothing until it has succeeded.

    def _prediction(self, item: Item, output: Any, problem: str | None = None) -> Prediction:
        entry = self._batcher.loader.manifest.entry(item.row)
        return Prediction(entry["id"], *get_utterance_info(entry), output, problem)
