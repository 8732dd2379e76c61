"""Experiments on a deterministic loss, which show why splitting a batch changes it."""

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
from asr_core.drill.determinism import hookable_modules
from asr_core.drill.probe_log import real_tensors, sketch
from asr_core.errors import Refused
from asr_core.models.base import SpeechModel
from asr_core.trainer.backward import Backward

# The relative gaps that are put down to a repeat, to another batch shape, and to random draws.
_REPEAT_GAP = 1e-6
_ROUNDING_GAP = 1e-4
_RANDOM_GAP = 0.25
_NUM_CANDIDATES = 32
STATE_REMEDY = "Hand such state over with `build_state`, and change it only after `trainer.step`."


class Findings(NamedTuple):
    """The result of the experiments.

    Attributes:
        causes: The causes that were found, each with its evidence and its remedy.
        still_draws: The loss is still random, so no two splits of a batch can give the same one.
    """

    causes: list[str]
    still_draws: bool


class _Result(NamedTuple):
    loss: float
    frames: float
    outputs: list[tuple[str, Tensor]]  # a sketch of the first utterance, after each module


class _Padded(Examples):
    """Examples whose batch is padded to one and a half times its length."""

    def batch(self, device: torch.device, step: int) -> Batch:
        batch = super().batch(device, step)
        padding = 0, 0, 0, batch.features.size(1) // 2
        return replace(batch, features=nn.functional.pad(batch.features, padding))


def pick_short_pair(loader: Loader, model: SpeechModel) -> Examples:
    """Read two utterances from the shorter half of `loader`'s set, the shorter first.

    Both are readable, and have transcripts that fit the output frames of `model`.
    """
    rows = np.argsort(loader.manifest.milliseconds, kind="stable")
    places = np.linspace(0, len(rows) // 2, _NUM_CANDIDATES, dtype=int)
    items = [item_at(loader.manifest, int(row)) for row in rows[np.unique(places)]]
    examples = loader.read(items).examples
    if examples:
        too_long = examples.find_unalignable(model)
        usable = [place for place in range(len(examples.ids)) if place not in too_long]
        if usable:
            return examples.select([usable[len(usable) // 2], usable[-1]])
    raise Refused("None of the short utterances that the drill has tried is usable. Remove them.")


def diagnose(passes: Backward, pair: Examples, step: int) -> Findings:
    """Find out why the loss of `passes` at `step` is no sum over utterances, using a `pair`.

    The experiments look for state in the model or the loss, for one utterance affecting another,
    for a mean in place of a sum, and for padding that counts.
    """
    run = partial(_forward, passes, step)
    both = run(pair)
    second = run(pair.select([1]))
    again = run(pair)
    name = _first_difference(both, again)
    if name:
        finding = f"The model keeps state: given the same batch again, {name} gave another output."
        return Findings([f"{finding} {STATE_REMEDY}"], still_draws=False)
    causes = _check_neighbours(passes.model, again, run(_change_second_utterance(pair)))
    if _differ(again.loss, both.loss, _REPEAT_GAP):
        finding = (
            f"The loss keeps state: given the same batch again, it went from {both.loss:.6g} to "
            f"{again.loss:.6g}, though the model's output was the same."
        )
        return Findings([*causes, f"{finding} {STATE_REMEDY}"], still_draws=False)
    passes._seed += 1
    still_draws = _differ(run(pair).loss, both.loss, _REPEAT_GAP)
    passes._seed -= 1
    alone = pair.select([0])
    first = run(alone)
    tolerance = _RANDOM_GAP if still_draws else _ROUNDING_GAP
    causes += _check_sums(first, run(pair.select([0, 0])), tolerance)
    if not (causes or still_draws):
        padded = run(_Padded(**vars(alone)))
        causes = _check_padding(first, padded) or _check_mixing(both, first, second)
    return Findings(causes, still_draws)


def _forward(passes: Backward, step: int, examples: Examples) -> _Result:
    outputs = []
    names = {module: name for name, module in passes.model.named_modules()}

    def record_output(module: nn.Module, inputs: Any, output: Any) -> None:
        batches = [x for x in real_tensors(output) if x.dim() > 1 and len(x) == len(examples.ids)]
        name = f"`{names[module] or 'forward'}` ({type(module).__name__})"
        outputs.append((name, sketch(each[0] for each in batches)))

    with ExitStack() as stack:
        for module in hookable_modules(list(names)):
            stack.enter_context(module.register_forward_hook(record_output))
        loss = passes.forward(examples, step, 0)
    return _Result(float(loss.total.detach()), float(loss.frames), outputs)


def _change_second_utterance(pair: Examples) -> Examples:
    """Change the second utterance's features. The shapes, and so the rounding, stay the same."""
    features = pair.features
    rows = pair.features.rows
    first = rows.narrow(0, features.starts[0], features.lengths[0])
    start = len(first) + 1
    other = 1 - 2 * rows.narrow(0, features.starts[1], features.lengths[1])
    gap = torch.zeros_like(rows[:1])
    changed = replace(
        features, rows=torch.cat([first, gap, other, gap]), starts=np.array([0, start])
    )
    return replace(pair, features=changed)


def _first_difference(before: _Result, after: _Result) -> str | None:
    """Return the name of the first module whose output for the first utterance differs."""
    for (name, a), (_, b) in zip(before.outputs, after.outputs, strict=False):
        if relative_gap([a], [b]) > _REPEAT_GAP:
            return name
    return None


def _check_neighbours(model: SpeechModel, before: _Result, after: _Result) -> list[str]:
    name = _first_difference(before, after)
    if not name:
        return []
    # A BatchNorm over flattened frames has no row for an utterance, so a later module shows it.
    names = [each for each, _ in before.outputs]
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


def _check_sums(once: _Result, twice: _Result, tolerance: float) -> list[str]:
    if _differ(twice.loss, 2 * once.loss, tolerance):
        if _differ(twice.loss, once.loss, tolerance):
            what = "A term of the loss is no sum"
        else:
            what = "The loss is divided by the batch size"
        return [
            f"{what}: an utterance gave {once.loss:.6g}, and two copies of it {twice.loss:.6g}. "
            "Return a sum over the utterances, with its count in `frames`. The trainer divides."
        ]
    if _differ(twice.frames, 2 * once.frames, tolerance):
        return [
            f"The loss's `frames` is no sum: it is {once.frames:g} for an utterance, and "
            f"{twice.frames:g} for two copies of it. Count over the whole micro-batch."
        ]
    return []


def _check_padding(alone: _Result, padded: _Result) -> list[str]:
    for what, before, after in (
        ("loss", alone.loss, padded.loss),
        ("count of frames", alone.frames, padded.frames),
    ):
        if _differ(after, before, _ROUNDING_GAP / 10):
            return [
                f"Padding counts: with more of it, an utterance's {what} went from {before:.6g} to "
                f"{after:.6g}. Mask it in the model and in the loss, with `layers.padding_mask`."
            ]
    return []


def _check_mixing(both: _Result, first: _Result, second: _Result) -> list[str]:
    separate = first.loss + second.loss
    if not _differ(both.loss, separate, _ROUNDING_GAP / 10):
        return []
    return [
        f"The loss mixes the utterances of a batch: two gave {both.loss:.6g} together, and "
        f"{separate:.6g} apart. Compute each one's term from that utterance alone."
    ]


def _differ(value: float, expected: float, tolerance: float) -> bool:
    return abs(value - expected) > tolerance * abs(expected)
