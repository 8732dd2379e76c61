"""Validation: the loss on the dev set, and the scores of greedy decoding."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from asr_core.batching.batcher import Batcher
from asr_core.data.batch import Batch, Examples
from asr_core.decoding.greedy import greedy_search
from asr_core.distributed.group import Group
from asr_core.evaluation.runner import evaluating, not_decoded, run_set
from asr_core.layers import Encoding, SpeechModel
from asr_core.losses.loss import Objective
from asr_core.losses.tally import Sums, Tally
from asr_core.run.crashes import CrashLog
from asr_core.run.incidents import Incident
from asr_core.scoring.alignment import score
from asr_core.tokenizer import Tokenizer

_SAMPLES = 3


@dataclass
class Verdict:
    scores: dict[str, Any]  # as checkpoints and events.jsonl keep them
    summary: str
    samples: str
    incidents: list[Incident]


@dataclass
class Measure:
    """What validation computes for one micro-batch."""

    model: SpeechModel
    objective: Objective
    tokenizer: Tokenizer
    precision: str
    device: torch.device

    def __call__(self, examples: Examples, step: int) -> tuple[Sequence[Any], Sums]:
        model, tally = self.model, Tally()
        with evaluating(model, step, self.precision, self.device):
            batch, too_long = examples.batch(self.device, step), examples.unalignable(model)
            with _encodings_of(model, batch) as made:
                if not too_long:
                    tally.add(self.objective(model, batch))
                elif rest := [n for n in range(len(batch.ids)) if n not in too_long]:
                    tally.add(self.objective(model, examples.select(rest).batch(self.device, step)))
            encoding = made[0] if made else model(batch.features, batch.feature_lengths)
        return [self.tokenizer.decode(path) for path in greedy_search(encoding)], tally.read()


def validate(
    measure: Measure, batcher: Batcher, name: str, step: int, *, group: Group, crashes: CrashLog
) -> Verdict:
    """`name` is the dev set's."""
    compute = partial(measure, step=step)
    predictions, sums = run_set(compute, batcher, "validation", group=group, crashes=crashes)
    transcripts = [each.transcript(each.output) for each in predictions]
    total, summed = score(transcripts), sums.losses.get("loss", math.nan)
    loss = summed / sums.frames if sums.frames and math.isfinite(summed) else None
    samples = transcripts[:: -(-len(transcripts) // _SAMPLES)]
    return Verdict(
        {"loss": loss, **total.as_dict()},
        f"step {step}  {name}: loss {loss or math.nan:.4f}, {total}",
        "\n".join(f"{t.id}\n  ref: {t.reference}\n  hyp: {t.hypothesis}" for t in samples),
        not_decoded(predictions),
    )


@contextmanager
def _encodings_of(model: SpeechModel, batch: Batch) -> Iterator[list[Encoding]]:
    """Collect those that the block makes of `batch`, so that it need not be encoded again."""
    made: list[Encoding] = []

    def keep(_: SpeechModel, inputs: tuple[Any, ...], encoding: Encoding) -> None:
        if len(inputs) == 2 and inputs[0] is batch.features:
            made.append(encoding)

    with model.register_forward_hook(keep):
        yield made
