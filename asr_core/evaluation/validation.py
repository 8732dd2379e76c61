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
from asr_core.evaluation.runner import Prediction, evaluating, run_set, undecoded_incidents
from asr_core.losses.loss import Metric, Objective
from asr_core.losses.tally import Sums, Tally, compute_means, merge_metrics
from asr_core.models.base import SpeechModel
from asr_core.models.interfaces import Search, SearchContext
from asr_core.records.journal import check_names
from asr_core.run.crashes import CrashLog
from asr_core.run.incidents import Incident
from asr_core.scoring.alignment import character_error_rate, score
from asr_core.scoring.rates import WER, Rate
from asr_core.seeds import derive_seed
from asr_core.system.randomness import seed_all
from asr_core.tokenizer import TextConfig, Tokenizer

_SHOWN_SAMPLES = 3


@dataclass(frozen=True)
class Validation:
    """A recipe's own validation, which replaces greedy decoding.

    Attributes:
        predict: Takes the model and a `Batch`, and returns an output for each utterance. It may be
            called again for the same utterances.
        score: Takes a `Prediction` for each utterance of the dev set, and returns a `Metric` for
            each score's name. Without it the outputs must be texts, and are scored by WER and CER.
    """

    predict: Callable[[Any, Batch], Sequence[Any] | Tensor]
    score: Callable[[list[Prediction]], Mapping[str, Metric]] | None = None


@dataclass
class ValidationResult:
    """The scores of one validation, with what the run's records say about it."""

    scores: dict[str, float | None]  # None stands for a score that is not finite.
    higher_is_better: set[str]
    counts: dict[str, float] = field(default_factory=dict)  # of errors and words
    summary: str = ""
    samples: str = ""
    incidents: list[Incident] = field(default_factory=list)
    text_rules: str | None = None


@dataclass
class ValidationStep:
    """The computation of the loss and the predictions for one micro-batch of the dev set."""

    model: SpeechModel
    objective: Objective
    custom: Validation | None
    tokenizer: Tokenizer | None
    precision: str
    device: torch.device
    seed: int
    rate: Rate = WER
    text: TextConfig | None = None  # the rules by which the references were normalised

    @property
    def gives_text(self) -> bool:
        """True if the predictions are texts, which are then scored by error rates."""
        if self.custom:
            return self.custom.score is None
        return bool(self.tokenizer and self.model.can_search)

    @property
    def known_scores(self) -> list[str]:
        """The names of the scores that are certain to exist. A validation may give more."""
        return ["loss", "wer", "cer", self.rate.name] if self.gives_text else ["loss"]

    def __call__(self, examples: Examples, step: int) -> tuple[Sequence[Any], Sums]:
        model = self.model
        tally = Tally()
        seed_all(derive_seed(self.seed, "validation", examples.ids[0]), self.device)
        with evaluating(model, step, self.precision, self.device):
            batch = examples.batch(self.device, step)
            too_long = examples.find_unalignable(model)
            with _capture_encodings(model, batch) as encodings:
                if not too_long:
                    tally.add(self.objective(model, batch))
                elif rest := [n for n in range(len(batch.ids)) if n not in too_long]:
                    tally.add(self.objective(model, examples.select(rest).batch(self.device, step)))
            outputs = self._predict(batch, encodings)
        return outputs, tally.read()

    def _predict(self, batch: Batch, encodings: list[Any]) -> Sequence[Any]:
        if self.custom:
            encodings.clear()
            return _per_utterance(self.custom.predict(self.model, batch), len(batch.ids))
        if self._search is None:
            return [None] * len(batch.ids)
        output = encodings[0] if encodings else self.model(batch.features, batch.feature_lengths)
        output = self.model.with_languages(output, batch.languages)
        return [best_text(each, Weights()) for each in self._search(output, [Weights()])]

    @cached_property
    def _search(self) -> Search | None:
        if self.tokenizer and self.model.can_search:
            return self.model.search(SearchContext.greedy(self.tokenizer, self.text))
        return None


def validate(
    validation_step: ValidationStep,
    batcher: Batcher,
    use_weights: Callable[[], AbstractContextManager[None]],
    step: int,
    *,
    group: Group,
    crashes: CrashLog,
) -> ValidationResult:
    """Score the dev set on all ranks together, and return the same result on each.

    Args:
        validation_step: Processes one micro-batch.
        batcher: Reads the dev set, and cuts it into micro-batches that fit.
        use_weights: Gives a context in which the model has the weights to be scored, such as their
            moving average.
        step: The training step.
        group: The ranks.
        crashes: Records what is running, in case the process dies.
    """
    with use_weights():
        compute = partial(validation_step, step=step)
        predictions, sums = run_set(compute, batcher, "validation", group=group, crashes=crashes)
    return group.run_on_main(lambda: _summarize(validation_step, predictions, sums))


def require_score(result: ValidationResult, name: str) -> None:
    """Refuse train.best_by=`name` unless `result` has such a score."""
    if name not in result.scores:
        raise Refused(
            f"train.best_by={name} is no score of this recipe's validation. Choose one of "
            f"{', '.join(result.scores)}."
        )


def _summarize(
    validation_step: ValidationStep, predictions: list[Prediction], sums: Sums
) -> ValidationResult:
    metrics = {"loss": Metric(0, 0)} | sums.as_metrics()
    if validation_step.custom and validation_step.custom.score:
        metrics = merge_metrics(metrics, validation_step.custom.score(predictions))
    values = compute_means(metrics)
    scalars = [name for name in metrics if not isinstance(values.get(name), Tensor)]
    numbers = {name: values.get(name, math.nan) for name in scalars}
    result = ValidationResult(
        {name: value if math.isfinite(value) else None for name, value in numbers.items()},
        {name for name, metric in metrics.items() if metric.higher_is_better},
        summary=", ".join(f"{name} {Ranking(name).format_score(x)}" for name, x in numbers.items()),
        incidents=undecoded_incidents(predictions),
        text_rules=validation_step.text.description if validation_step.text else None,
    )
    if validation_step.gives_text:
        _add_error_rates(result, predictions, validation_step.rate)
    check_names(numbers.keys() - sums.losses.keys() - {"loss"})
    return result


def _add_error_rates(result: ValidationResult, predictions: list[Prediction], rate: Rate) -> None:
    not_texts = [each.output for each in predictions if not isinstance(each.output, str | None)]
    if not_texts:
        raise Refused(
            f"Validation's predict gives a {type(not_texts[0]).__name__}. Let it give texts, or "
            "give Validation a `score` too."
        )
    transcripts = [each.transcript(each.output) for each in predictions]
    total = score(transcripts)
    counts = total.as_dict()
    rates = {"wer": counts.pop("wer"), "cer": character_error_rate(transcripts, rate)}
    if rate != WER:
        total = score(transcripts, rate)
        rates[rate.name] = total.wer
    check_names(result.scores, taken=[*rates, *counts])
    result.scores = result.scores | rates
    result.counts = counts
    result.summary += f", {total.describe(rate)}"
    samples = transcripts[:: math.ceil(len(transcripts) / _SHOWN_SAMPLES)]
    result.samples = "\n".join(
        f"{t.id}\n  ref: {t.reference}\n  hyp: {t.hypothesis}" for t in samples
    )


def _per_utterance(outputs: Sequence[Any] | Tensor, count: int) -> list[Any]:
    """Return a list on the host. Rows are copied, or pickling one would send its whole batch."""
    rows = list(outputs.cpu() if isinstance(outputs, Tensor) else outputs)
    if len(rows) != count:
        raise Refused(f"Validation's predict gives {len(rows)} outputs for {count} utterances.")
    return [row.to("cpu", copy=True) if isinstance(row, Tensor) else row for row in rows]


@contextmanager
def _capture_encodings(model: SpeechModel, batch: Batch) -> Iterator[list[Any]]:
    """Collect the model's outputs for `batch` in the block, so that it is encoded only once."""
    encodings: list[Any] = []

    def capture(_: SpeechModel, inputs: tuple[Any, ...], output: Any) -> None:
        if len(inputs) == 2 and inputs[0] is batch.features:
            encodings.append(output)

    with model.register_forward_hook(capture):
        yield encodings
