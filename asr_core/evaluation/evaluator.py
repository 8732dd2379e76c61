"""Validation and decoding. Every utterance is scored: one that cannot be decoded as errors."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from asr_core.batching.batcher import Ladder
from asr_core.batching.probes import make_probe, shortest_item
from asr_core.batching.share import Share
from asr_core.data.batch import Batch, Examples
from asr_core.data.plan import Item, items_at
from asr_core.data.reader import Reader
from asr_core.data.workers import Workers
from asr_core.decoding.candidates import Candidate
from asr_core.decoding.greedy import greedy_search
from asr_core.layers import Encoding, SpeechModel
from asr_core.layers.speech_model import LATE_STEP
from asr_core.optim.precision import autocast
from asr_core.run.rank import Rank
from asr_core.scoring.alignment import Transcript
from asr_core.trainer.backward import unalignable
from asr_core.trainer.learner import Objective

PLACE = "validation"


@dataclass
class Evaluation:
    transcripts: list[Transcript] = field(default_factory=list)  # greedy, by id
    candidates: dict[str, list[Candidate]] = field(default_factory=dict)  # the search's
    loss: float = 0.0  # summed over the utterances that have one
    frames: int = 0

    def add(self, other: "Evaluation") -> None:
        self.transcripts += other.transcripts
        self.candidates |= other.candidates
        self.loss, self.frames = self.loss + other.loss, self.frames + other.frames


def not_decoded(transcripts: list[Transcript]) -> list[dict[str, Any]]:
    """An incident for each utterance that has no hypothesis."""
    return [
        {"event": "not_decoded", "utterance": name, "message": f"{name} counts as errors: {why}"}
        for name, _, _, why, _ in transcripts
        if why
    ]


class Evaluator:
    """Greedy decoding of one set, with its loss and a search's candidates if those are given."""

    def __init__(
        self,
        rank: Rank,
        model: SpeechModel,
        reader: Reader,
        workers: Workers,
        objective: Objective | None = None,
        *,
        search: Callable[[Encoding], list[list[Candidate]]] | None = None,
    ) -> None:
        self._rank, self._model, self._reader, self._workers = rank, model, reader, workers
        self._objective, self._search = objective, search
        self._activity = "validation" if objective else "decoding"
        self.manifest = reader.manifest
        probe = make_probe(model, reader, lambda examples: self._compute(examples, LATE_STEP))
        self.ladder = Ladder(rank, probe, shortest_item(self.manifest), whole_sets=True)
        self.phase, self.is_full_size = "loading", True
        self._step, self._mine = 0, Evaluation()

    def evaluate(self, step: int) -> Evaluation:
        self._step, self._mine, whole = step, Evaluation(), Evaluation()
        for part in self._rank.group.gather_from(self._run_share):
            whole.add(part)
        self._rank.guard.leave()
        for name, details in self.manifest.unreadable.items():
            whole.transcripts.append(Transcript(name, details["text"], "", details["reason"]))
        whole.transcripts.sort(key=lambda transcript: transcript.id)
        return whole

    def run(self, items: list[Item], examples: Examples) -> None:
        self.phase = self._activity
        hypotheses, result = self._compute(examples, self._step)
        result.transcripts = list(map(self._transcript, items, hypotheses))
        self._mine.add(result)

    def roll_back(self) -> bool:
        return False  # `run` keeps nothing until it has succeeded

    def _run_share(self) -> Evaluation:
        count = len(self.manifest)
        items = items_at(self.manifest, np.arange(count), np.ones(count))
        share = Share(self._rank, self._reader, items, PLACE)
        self._rank.guard.enter(PLACE, self._rank.tick)
        parts = deque(map(share.part, self.ladder.micro_batches(share.items)))
        self._workers.follow(self._reader, iter([part.for_workers for part in parts]))
        while parts:  # each is dropped, with its features, once it is done
            parts[0].take_from(self._workers)
            self.ladder.run(parts.popleft(), self)
        self.ladder.end_round()
        self._rank.guard.note()
        for item, (_, _, reason) in share.set_aside.items():
            self._mine.transcripts.append(self._transcript(item, "", reason))
        return self._mine

    def _transcript(self, item: Item, hypothesis: str, problem: str | None = None) -> Transcript:
        entry = self.manifest.entry(item.row)  # once: `id`, `text` and `speaker` would each read it
        said = entry["supervisions"][0]
        return Transcript(entry["id"], said["text"], hypothesis, problem, said.get("speaker"))

    @torch.no_grad()
    def _compute(self, examples: Examples, step: int) -> tuple[list[str], Evaluation]:
        model, device, result = self._model, self._rank.device, Evaluation()
        if model.training:
            model.eval()
        model.current_step = step
        with autocast(self._rank.cfg.precision, device):
            batch, encoding = examples.batch(device, step), None
            too_long = unalignable(model, examples) if self._objective else {}
            scorable = [place for place in range(len(batch.ids)) if place not in too_long]
            if self._objective and scorable:
                scored = examples.select(scorable).batch(device, step) if too_long else batch
                with _encodings_of(model, batch) as made:
                    loss = self._objective(model, scored)
                result.loss, result.frames = float(loss.total), loss.frames
                encoding = made[0] if made else None
            encoding = encoding or model(batch.features, batch.feature_lengths)
            if self._search:
                result.candidates = dict(zip(batch.ids, self._search(encoding), strict=True))
        return [self._reader.tokenizer.decode(path) for path in greedy_search(encoding)], result


@contextmanager
def _encodings_of(model: SpeechModel, batch: Batch) -> Iterator[list[Encoding]]:
    """Collect those that the block makes of `batch`, so that it need not be encoded again."""
    made: list[Encoding] = []

    def keep(_: SpeechModel, inputs: tuple[Any, ...], encoding: Encoding) -> None:
        if len(inputs) == 2 and inputs[0] is batch.features:
            made.append(encoding)

    with model.register_forward_hook(keep):
        yield made
