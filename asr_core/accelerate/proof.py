"""Holding a replay to the plain path: the loss, and each parameter's gradient.

How far the two may differ is measured too. The plain path runs once as exactly as it can, and once
as it trains; a replay may be a few times as far from the first as the second is.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from asr_core.accelerate.path import PackedPath
from asr_core.accelerate.stages import or_unsupported
from asr_core.accelerate.trials import Trial
from asr_core.data.load.batch import Batch, Examples
from asr_core.layers.deferred import Deferred
from asr_core.layers.packing import Unsupported
from asr_core.layers.probing import PROBE_STEP
from asr_core.layers.recompute import recomputing
from asr_core.losses.loss import Objective
from asr_core.models.base import SpeechModel
from asr_core.optim.optimization import Optimization
from asr_core.optim.precision import autocast
from asr_core.seeds import derive_seed
from asr_core.system.randomness import seed_all

_TIMES_PLAIN_ERROR = 4
_SLACK = {"fp32": 1e-3, "fp16": 5e-3, "bf16": 1e-2}
_NUDGE = 1 + 2**-20  # on the features, so that even fp32 shows what rounding does
_SAME, _SAME_FEATURES = 1e-4, 2e-3
_PIECE = 1 << 22


class _Errors(NamedTuple):
    loss: float
    gradients: Tensor  # (parameters,), the norms of the differences
    touched: int


@dataclass
class Proof:
    """It leaves the model as it was, and the gradient buffer at zero."""

    model: SpeechModel
    objective: Objective
    optimization: Optimization
    precision: str
    seed: int
    tick: Callable[[], None]

    @property
    def device(self) -> torch.device:
        return self.optimization.gradients.flat.device

    def of_model(self, path: PackedPath, trials: Iterator[Trial], step: int) -> str | None:
        """How near the replay is; None if the plain path has no finite gradient to compare with.

        A mismatch counts only if each trial shows one, since rounding has its outliers.
        """
        if (first := next(trials, None)) is None:
            return None
        mismatch = None
        with self._leaving_no_trace():
            for _, examples in trials:
                exact, plain = self._references(examples, step)
                if not math.isfinite(plain.loss + float(plain.gradients.sum())):
                    continue
                if not path.stages.recordings:
                    self._replay(path, first.examples, step)
                ours = exact.errors(self._replay(path, examples, step))
                if not path.stages.recordings:
                    raise Unsupported("the loss never calls model(features, lengths)")
                with or_unsupported("the model"):
                    self._check_independence(path, examples, step)
                if not (mismatch := exact.mismatch(ours, plain, _SLACK[self.precision])):
                    return f"{exact.describe(ours)}; the plain path's, {exact.describe(plain)}"
        if mismatch:
            raise Unsupported(f"a replay differs from the plain path in {mismatch}")
        return None

    def of_front_end(self, path: PackedPath, samples: Examples, features: Examples) -> None:
        with or_unsupported("the front end"), path.running(samples, 0, as_trial=True) as made:
            ours, theirs = (each.features.padded(self.device) for each in (made, features))
        gap = float((ours - theirs).abs().mean()) if ours.shape == theirs.shape else math.inf
        if not gap < _SAME_FEATURES:
            raise Unsupported(f"the device's differ from theirs by {gap:.1g} on average")

    def _references(self, examples: Examples, step: int) -> tuple["_Exact", _Errors]:
        with recomputing(True), _without_dropout(self.model):  # it must fit beside the graphs
            with _without_tf32():
                late = self._pass(examples.batch(self.device, step), "fp32", as_of=PROBE_STEP)
                loss = self._pass(examples.batch(self.device, step), "fp32")
            if abs(late - loss) > _SAME * abs(loss):
                raise Unsupported("the model's output depends on the step, which a graph freezes")
            exact = _Exact(self.model, self.optimization, loss)
            batch = examples.batch(self.device, step)
            nudged = replace(batch, features=batch.features * _NUDGE)
            return exact, exact.errors(self._pass(nudged, self.precision))

    def _replay(self, path: PackedPath, examples: Examples, step: int) -> float:
        with or_unsupported("the loss"), path.running(examples, step, as_trial=True):
            return self._pass(examples.batch(self.device, step), self.precision)

    def _pass(self, batch: Batch, precision: str, as_of: int | None = None) -> float:
        """With `as_of`, the model takes that for the step, and only goes forwards."""
        self.tick()
        self.optimization.gradients.zero()
        seed_all(derive_seed(self.seed, "proof", *batch.ids), self.device)
        self.model.set_step(as_of or batch.step)
        with autocast(precision, self.device):
            loss = self.objective(self.model, batch).total
        if not as_of:  # at a scale at which fp16 does not overflow
            (loss * min(1.0, self.optimization.scale.factor)).backward()
        return float(loss.detach())

    def _check_independence(self, path: PackedPath, examples: Examples, step: int) -> None:
        batch, middle, outputs = examples.batch(self.device, step), len(examples.ids) // 2, []
        others = 1 - batch.features
        others[middle] = batch.features[middle]
        for features in (batch.features, others):
            with path.running(examples, step, as_trial=True), autocast(self.precision, self.device):
                leaves = tree_leaves(self.model(features, batch.feature_lengths))
            tensors = [x.arrange(x.logits) if isinstance(x, Deferred) else x for x in leaves]
            outputs.append([x[middle].detach().float() for x in tensors if x is not None])
        for before, after in zip(*outputs, strict=True):
            if (after - before).abs().max() > _SAME * before.abs().max():
                raise Unsupported(
                    "an utterance's output depends on its neighbours, so some layer mixes frames "
                    "without knowing the packed layout"
                )

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        if not self.model.training:
            self.model.train()
        try:
            yield
        finally:
            self.optimization.gradients.zero()
            for buffer, before in buffers:
                buffer.copy_(before)


class _Exact:
    """The gradient that is in the buffer now, kept on the host."""

    def __init__(self, model: SpeechModel, optimization: Optimization, loss: float) -> None:
        self._gradients, frozen = optimization.gradients, optimization.frozen
        self._params = {name: x for name, x in model.named_parameters() if x not in frozen}
        self._loss, self._touched, self._norms = loss, self._gradients.touched, self._norms_now()
        self._flat = self._gradients.flat.to("cpu", copy=True)

    def errors(self, loss: float) -> _Errors:
        """Of the gradient that is in the buffer now, which this spoils."""
        flat = self._gradients.flat
        for piece, exact in zip(flat.split(_PIECE), self._flat.split(_PIECE), strict=True):
            piece.sub_(exact.to(flat.device))
        return _Errors(abs(loss - self._loss), self._norms_now(), self._gradients.touched)

    def mismatch(self, ours: _Errors, plain: _Errors, slack: float) -> str | None:
        names, whole = list(self._params), self._norms.norm()
        if not ours.loss <= _TIMES_PLAIN_ERROR * plain.loss + slack * abs(self._loss):
            return f"the loss, by {ours.loss / max(abs(self._loss), 1e-30):.1%}"
        if odd := ours.touched ^ self._touched:
            return f"whether {names[odd.bit_length() - 1]} gets a gradient"
        # One that should be zero is all rounding, so each counts as a thousandth of the whole.
        sizes = self._norms.clamp(min=max(1e-3 * float(whole) / len(names) ** 0.5, 1e-30))
        usual = torch.maximum(plain.gradients, sizes * plain.gradients.norm() / sizes.norm())
        excess = (ours.gradients / (_TIMES_PLAIN_ERROR * usual + slack * sizes)).nan_to_num(
            math.inf
        )
        if excess[worst := int(excess.argmax())] > 1:
            return f"the gradient of {names[worst]}, by {ours.gradients[worst] / sizes[worst]:.1%}"
        return None

    def describe(self, errors: _Errors) -> str:
        return f"within {errors.gradients.norm() / self._norms.norm().clamp(min=1e-30):.1e}"

    def _norms_now(self) -> Tensor:
        gradients = [param.grad for param in self._params.values() if param.grad is not None]
        return torch.stack(torch._foreach_norm(gradients)).cpu().double()


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Dropout | nn.MultiheadAttention):
                stack.callback(setattr, module, "training", module.training)
                module.training = False
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
