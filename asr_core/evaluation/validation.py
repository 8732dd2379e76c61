"""Validation: the loss on the dev set, its metrics, and the scores of the model's predictions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from asr_core.batching.batcher import Batcher
from asr_core.checkpoint.ranking import Ranking
from asr_core.data.load.batch import Batch, Examples
from asr_core.decoding.candidates import Weights, best_text
from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.evaluation.runner import Prediction, evaluating, not_decoded, run_set
from asr_core.losses.loss import Metric, Objective
from asr_core.losses.tally import Sums, Tally, means, merged
from asr_core.models.base import SpeechModel
from asr_core.models.interfaces import Search, SearchContext
from asr_core.records.journal import check_names
from asr_core.run.crashes import CrashLog
from asr_core.run.incidents import Incident
from asr_core.scoring.alignment import character_error_rate, score
from asr_core.scoring.rates import WER, Rate
from asr_core.seeds import derive_seed
from asr_core.system.randomness import seed_all
from asr_core.tokenizer import Tokenizer

_SAMPLES = 3


@dataclass(frozen=True)
class Validation:
    """A recipe's own, in place of greedy decoding.

    `predict(model, batch)` gives an output for each utterance. It may be called again for the
    same ones. `score` is given those of the whole set. Without it they must be texts, and are
    scored by WER and CER.
    """

    predict: Callable[[Any, Batch], Sequence[Any] | Tensor]
    score: Callable[[list[Prediction]], Mapping[str, Metric]] | None = None


@dataclass
class ValidationResult:
    scores: dict[str, float | None]  # None: not finite
    higher_is_better: set[str]
    counts: dict[str, float] = field(default_factory=dict)  # behind the error rates
    summary: str = ""
    samples: str = ""
    incidents: list[Incident] = field(default_factory=list)
    text_rules: str | None = None


@dataclass
class ValidationStep:
    """What validation computes for one micro-batch."""

    model: SpeechModel
    objective: Objective
    own: Validation | None
    tokenizer: Tokenizer | None
    precision: str
    device: torch.device
    seed: int
    rate: Rate = WER
    text_rules: str | None = None  # describes how the references were normalised

    @property
    def gives_text(self) -> bool:
        return (
            self.own.score is None if self.own else bool(self.tokenizer and self.model.can_search)
        )

    @property
    def certain_scores(self) -> list[str]:
        """Only a validation shows which others there are."""
        return ["loss", "wer", "cer", self.rate.name] if self.gives_text else ["loss"]

    def __call__(self, examples: Examples, step: int) -> tuple[Sequence[Any], Sums]:
        model, tally = self.model, Tally()
        seed_all(derive_seed(self.seed, "validation", examples.ids[0]), self.device)
        with evaluating(model, step, self.precision, self.device):
            batch, too_long = examples.batch(self.device, step), examples.unalignable(model)
            with _encodings_of(model, batch) as made:
                if not too_long:
                    tally.add(self.objective(model, batch))
                elif rest := [n for n in range(len(batch.ids)) if n not in too_long]:
                    tally.add(self.objective(model, examples.select(rest).batch(self.device, step)))
            outputs = self._predict(batch, made)
        return outputs, tally.read()

    def _predict(self, batch: Batch, made: list[Any]) -> Sequence[Any]:
        if self.own:
            made.clear()
            return _one_each(self.own.predict(self.model, batch), len(batch.ids))
        if self._search is None:
            return [None] * len(batch.ids)
        output = made[0] if made else self.model(batch.features, batch.feature_lengths)
        return [best_text(each, Weights()) for each in self._search(output, [Weights()])]

    @cached_property
    def _search(self) -> Search | None:
        if self.tokenizer and self.model.can_search:
            return self.model.search(SearchContext.greedy(self.tokenizer))
        return None


def validate(
    measure: ValidationStep,
    batcher: Batcher,
    weights: Callable[[], AbstractContextManager[None]],
    step: int,
    *,
    group: Group,
    crashes: CrashLog,
) -> ValidationResult:
    """Within `weights()` the model has those that are to be judged."""
    with weights():
        compute = partial(measure, step=step)
        predictions, sums = run_set(compute, batcher, "validation", group=group, crashes=crashes)
    return group.from_main(lambda: _judge(measure, predictions, sums))


def require_score(verdict: ValidationResult, name: str) -> None:
    if name not in verdict.scores:
        raise Refused(
            f"train.best_by={name} is no score of this recipe's validation. Choose one of "
            f"{', '.join(verdict.scores)}."
        )


def _judge(measure: ValidationStep, predictions: list[Prediction], sums: Sums) -> ValidationResult:
    metrics = {"loss": Metric(0, 0)} | sums.as_metrics()
    if measure.own and measure.own.score:
        metrics = merged(metrics, measure.own.score(predictions))
    values = means(metrics)
    numbers = {k: values.get(k, math.nan) for k in metrics if not isinstance(values.get(k), Tensor)}
    verdict = ValidationResult(
        {name: value if math.isfinite(value) else None for name, value in numbers.items()},
        {name for name, metric in metrics.items() if metric.higher_is_better},
        summary=", ".join(f"{name} {Ranking(name).show(x)}" for name, x in numbers.items()),
        incidents=not_decoded(predictions),
        text_rules=measure.text_rules,
    )
    if measure.gives_text:
        _add_error_rates(verdict, predictions, measure.rate)
    check_names(numbers.keys() - sums.losses.keys() - {"loss"})
    return verdict


def _add_error_rates(verdict: ValidationResult, predictions: list[Prediction], rate: Rate) -> None:
    if odd := [x.output for x in predictions if not isinstance(x.output, str | None)]:
        raise Refused(
            f"Validation's predict gives a {type(odd[0]).__name__}. Let it give texts, or give "
            "Validation a `score` too."
        )
    transcripts = [each.transcript(each.output) for each in predictions]
    total = score(transcripts)
    counts = total.as_dict()
    rates = {"wer": counts.pop("wer"), "cer": character_error_rate(transcripts, rate)}
    if rate != WER:
        total = score(transcripts, rate)
        rates[rate.name] = total.wer
    check_names(verdict.scores, taken=[*rates, *counts])
    verdict.scores, verdict.counts = verdict.scores | rates, counts
    verdict.summary += f", {total.describe(rate)}"
    samples = transcripts[:: -(-len(transcripts) // _SAMPLES)]
    verdict.samples = "\n".join(
        f"{t.id}\n  ref: {t.reference}\n  hyp: {t.hypothesis}" for t in samples
    )


def _one_each(outputs: Sequence[Any] | Tensor, count: int) -> list[Any]:
    """On the host. Each row is a copy, or it would take its whole batch to the other ranks."""
    rows = list(outputs.cpu() if isinstance(outputs, Tensor) else outputs)
    if len(rows) != count:
        raise Refused(f"Validation's predict gives {len(rows)} outputs for {count} utterances.")
    return [row.to("cpu", copy=True) if isinstance(row, Tensor) else row for row in rows]


@contextmanager
def _encodings_of(model: SpeechModel, batch: Batch) -> Iterator[list[Any]]:
    """Collect those that the block makes of `batch`, so that it need not be encoded again."""
    made: list[Any] = []

    def keep(_: SpeechModel, inputs: tuple[Any, ...], output: Any) -> None:
        if len(inputs) == 2 and inputs[0] is batch.features:
            made.append(output)

    with model.register_forward_hook(keep):
        yield made
