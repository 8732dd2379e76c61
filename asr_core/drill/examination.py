"""Experiments on a steadied loss, which show why splitting a batch changes it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asr_core.batching.share import Loader
from asr_core.data.load.batch import Batch, Examples
from asr_core.data.load.plan import item_at
from asr_core.drill.comparison import relative_gap
from asr_core.drill.notes import numbers_in, sketch
from asr_core.drill.steadying import hookable
from asr_core.errors import Refused
from asr_core.models.base import SpeechModel
from asr_core.trainer.backward import Backward

_SAME, _ROUNDING, _CHANCE = 1e-6, 1e-4, 0.25
_TRIED_UTTERANCES = 32
KEEP_NO_STATE = "Hand such state over with `build_state`, and change it only after `trainer.step`."


class Findings(NamedTuple):
    causes: list[str]  # each with its evidence and its remedy
    still_draws: bool  # so that no two splits of a batch can give the same loss


class _Result(NamedTuple):
    loss: float
    frames: float
    rows: list[tuple[str, Tensor]]  # each module's output for the first utterance, as it returned


class _Padded(Examples):
    """With half as much padding again."""

    def batch(self, device: torch.device, step: int) -> Batch:
        batch = super().batch(device, step)
        padding = 0, 0, 0, batch.features.size(1) // 2
        return replace(batch, features=nn.functional.pad(batch.features, padding))


def short_pair(loader: Loader, model: SpeechModel) -> Examples:
    """Two usable utterances of the shorter half, the shorter first."""
    rows = np.argsort(loader.manifest.milliseconds, kind="stable")
    places = np.linspace(0, len(rows) // 2, _TRIED_UTTERANCES, dtype=int)
    items = [item_at(loader.manifest, int(row)) for row in rows[np.unique(places)]]
    if examples := loader.read(items).examples:
        too_long = examples.unalignable(model)
        if usable := [place for place in range(len(examples.ids)) if place not in too_long]:
            return examples.select([usable[len(usable) // 2], usable[-1]])
    raise Refused("None of the short utterances that the drill has tried is usable. Remove them.")


def examine(passes: Backward, pair: Examples, step: int) -> Findings:
    run = partial(_run, passes, step)
    both, second = run(pair), run(pair.select([1]))
    again = run(pair)
    if name := _first_difference(both, again):
        finding = f"The model keeps state: given the same batch again, {name} gave another output."
        return Findings([f"{finding} {KEEP_NO_STATE}"], still_draws=False)
    causes = _neighbours(passes.model, again, run(_with_another_neighbour(pair)))
    if _differ(again.loss, both.loss, _SAME):
        finding = (
            f"The loss keeps state: given the same batch again, it went from {both.loss:.6g} to "
            f"{again.loss:.6g}, though the model's output was the same."
        )
        return Findings([*causes, f"{finding} {KEEP_NO_STATE}"], still_draws=False)
    passes._seed += 1
    still_draws = _differ(run(pair).loss, both.loss, _SAME)
    passes._seed -= 1
    first = run(alone := pair.select([0]))
    causes += _sums(first, run(pair.select([0, 0])), _CHANCE if still_draws else _ROUNDING)
    if not (causes or still_draws):
        causes = _padding(first, run(_Padded(**vars(alone)))) or _mixing(both, first, second)
    return Findings(causes, still_draws)


def _run(passes: Backward, step: int, examples: Examples) -> _Result:
    rows, names = [], {module: name for name, module in passes.model.named_modules()}

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        batches = [x for x in numbers_in(output) if x.dim() > 1 and len(x) == len(examples.ids)]
        name = f"`{names[module] or 'forward'}` ({type(module).__name__})"
        rows.append((name, sketch(each[0] for each in batches)))

    with ExitStack() as stack:
        for module in hookable(list(names)):
            stack.enter_context(module.register_forward_hook(note))
        loss = passes.forward(examples, step, 0)
    return _Result(float(loss.total.detach()), float(loss.frames), rows)


def _with_another_neighbour(pair: Examples) -> Examples:
    """All shapes stay the same, and so does the rounding."""
    features, rows = pair.features, pair.features.rows
    first = rows.narrow(0, features.starts[0], features.lengths[0])
    start = len(first) + 1
    other = 1 - 2 * rows.narrow(0, features.starts[1], features.lengths[1])
    gap = torch.zeros_like(rows[:1])
    changed = replace(
        features, rows=torch.cat([first, gap, other, gap]), starts=np.array([0, start])
    )
    return replace(pair, features=changed)


def _first_difference(before: _Result, after: _Result) -> str | None:
    pairs = zip(before.rows, after.rows, strict=False)
    return next((name for (name, a), (_, b) in pairs if relative_gap([a], [b]) > _SAME), None)


def _neighbours(model: SpeechModel, before: _Result, after: _Result) -> list[str]:
    if not (name := _first_difference(before, after)):
        return []
    # A BatchNorm over flattened frames has no row for an utterance, so a later module shows it.
    names = [each for each, _ in before.rows]
    norms = _batch_norms(model, names[: names.index(name) + 1])
    finding = "an utterance's output changed when only its neighbour did"
    if norms:
        return [
            f"{norms[0]} is a BatchNorm: from there on, {finding}. Use LayerNorm, or keep it in "
            "eval mode."
        ]
    return [f"{name} mixes the utterances of a batch: {finding}. Let it treat each by itself."]


def _batch_norms(model: SpeechModel, among: Sequence[str]) -> list[str]:
    names = (
        f"`{name}` ({type(module).__name__})"
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
    )
    return [name for name in names if name in among]


def _sums(once: _Result, twice: _Result, most: float) -> list[str]:
    if _differ(twice.loss, 2 * once.loss, most):
        is_mean = not _differ(twice.loss, once.loss, most)
        what = (
            "The loss is divided by the batch size" if is_mean else "A term of the loss is no sum"
        )
        return [
            f"{what}: an utterance gave {once.loss:.6g}, and two copies of it {twice.loss:.6g}. "
            "Return a sum over the utterances, with its count in `frames`. The trainer divides."
        ]
    if _differ(twice.frames, 2 * once.frames, most):
        return [
            f"The loss's `frames` is no sum: it is {once.frames:g} for an utterance, and "
            f"{twice.frames:g} for two copies of it. Count over the whole micro-batch."
        ]
    return []


def _padding(alone: _Result, padded: _Result) -> list[str]:
    for what, before, after in (
        ("loss", alone.loss, padded.loss),
        ("count of frames", alone.frames, padded.frames),
    ):
        if _differ(after, before, _ROUNDING / 10):
            return [
                f"Padding counts: with more of it, an utterance's {what} went from {before:.6g} to "
                f"{after:.6g}. Mask it in the model and in the loss, with `layers.padding_mask`."
            ]
    return []


def _mixing(both: _Result, first: _Result, second: _Result) -> list[str]:
    if not _differ(both.loss, apart := first.loss + second.loss, _ROUNDING / 10):
        return []
    return [
        f"The loss mixes the utterances of a batch: two gave {both.loss:.6g} together, and "
        f"{apart:.6g} apart. Compute each one's term from that utterance alone."
    ]


def _differ(value: float, expected: float, most: float) -> bool:
    return abs(value - expected) > most * abs(expected)
