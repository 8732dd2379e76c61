"""Validation and decoding. Every utterance is scored: one that cannot be decoded as errors."""

from dataclasses import dataclass

import torch

from asr_core.data.batch import Example, collate
from asr_core.data.plan import Item, item_at
from asr_core.data.reader import Reader
from asr_core.decoding.greedy import greedy_search
from asr_core.decoding.scoring import Transcript
from asr_core.layers import SpeechModel
from asr_core.trainer.backward import unalignable
from asr_core.trainer.ladder import Ladder
from asr_core.trainer.learner import Objective
from asr_core.trainer.precision import autocast
from asr_core.trainer.probes import LATE_STEP, make_probe, shortest_item
from asr_core.trainer.rank import Rank
from asr_core.trainer.share import Share

PLACE = "validation"


@dataclass
class Evaluation:
    transcripts: list[Transcript]  # by id
    loss: float | None  # per frame, over the utterances that have one


class Evaluator:
    """Greedy decoding of one set, with its loss if there is an `objective`."""

    def __init__(
        self, rank: Rank, model: SpeechModel, reader: Reader, objective: Objective | None = None
    ) -> None:
        self._rank, self._model, self._reader, self._objective = rank, model, reader, objective
        self._activity = "validation" if objective else "decoding"
        self.manifest = reader.manifest
        probe = make_probe(model, reader, lambda examples: self._compute(examples, LATE_STEP))
        self.ladder = Ladder(rank, probe, shortest_item(self.manifest), whole_sets=True)
        self.phase = "loading"
        self._step, self._loss, self._frames = 0, 0.0, 0
        self._transcripts: list[Transcript] = []

    def evaluate(self, step: int) -> Evaluation:
        self._step, self._loss, self._frames, self._transcripts = step, 0.0, 0, []
        parts, losses, frames = zip(*self._rank.group.gather_from(self._run_share), strict=True)
        self._rank.guard.leave()
        transcripts = [transcript for part in parts for transcript in part]
        for name, details in self.manifest.unreadable.items():
            transcripts.append(Transcript(name, details["text"], "", details["reason"]))
        return Evaluation(sorted(transcripts), sum(losses) / sum(frames) if sum(frames) else None)

    def run(self, examples: dict[Item, Example]) -> None:
        self.phase = self._activity
        hypotheses, loss, frames = self._compute(list(examples.values()), self._step)
        self._transcripts += [
            Transcript(example.id, self.manifest.text(item.row), hypothesis)
            for (item, example), hypothesis in zip(examples.items(), hypotheses, strict=True)
        ]
        self._loss, self._frames = self._loss + loss, self._frames + frames

    def roll_back(self) -> bool:
        return False  # `run` keeps nothing until it has succeeded

    def _run_share(self) -> tuple[list[Transcript], float, int]:
        items = [item_at(self.manifest, row) for row in range(len(self.manifest))]
        share = Share(self._rank, self._reader, items, PLACE)
        self._rank.guard.enter(PLACE, self._rank.tick)
        self.ladder.run(share, self)
        self.ladder.end_round()
        self._rank.guard.note()
        for item, (name, _, reason) in share.set_aside.items():
            self._transcripts.append(Transcript(name, self.manifest.text(item.row), "", reason))
        return self._transcripts, self._loss, self._frames

    @torch.no_grad()
    def _compute(self, examples: list[Example], step: int) -> tuple[list[str], float, int]:
        model, device = self._model, self._rank.device
        if model.training:
            model.eval()
        with autocast(self._rank.cfg.precision, device):
            batch = collate(examples, device, step)
            paths = greedy_search(model(batch.features, batch.feature_lengths))
            hypotheses = [self._reader.tokenizer.decode(path) for path in paths]
            scorable = [example for example in examples if not unalignable(model, example)]
            if self._objective is None or not scorable:
                return hypotheses, 0.0, 0
            loss = self._objective(model, collate(scorable, device, step))
        return hypotheses, float(loss.total), loss.frames
