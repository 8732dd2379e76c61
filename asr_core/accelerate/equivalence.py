"""Checking a replay against the plain path: the loss, and each parameter's gradient.

The tolerance is measured too. The plain path runs once as exactly as it can, and once as it trains.
A replay may be a few times as far from the first as the second is.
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
from asr_core.accelerate.stages import errors_as_unsupported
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

_ERROR_FACTOR = 4
_RELATIVE_TOLERANCE = {"fp32": 1e-3, "fp16": 5e-3, "bf16": 1e-2}
_NUDGE = 1 + 2**-20  # This factor on the features makes even fp32 show what rounding does.
_OUTPUT_TOLERANCE = 1e-4
_FEATURE_TOLERANCE = 2e-3
_CHUNK_ELEMENTS = 1 << 22


class _Errors(NamedTuple):
    loss: float
    gradients: Tensor  # (parameters,), the norms of the differences
    touched: int


@dataclass
class EquivalenceCheck:
    """The check that the accelerated path computes what the plain path does.

    It leaves the model as it was, and the gradient buffer at zero. `heartbeat` is called before
    each pass.
    """

    model: SpeechModel
    objective: Objective
    optimization: Optimization
    precision: str
    seed: int
    heartbeat: Callable[[], None]

    @property
    def device(self) -> torch.device:
        """The device of the gradients."""
        return self.optimization.gradients.flat.device

    def check_model(self, path: PackedPath, trials: Iterator[Trial], step: int) -> str | None:
        """Compare replays of `path` with the plain path at `step`, and describe the difference.

        The first of the `trials` serves only for the capture. A mismatch counts only if each of the
        others shows one, since rounding has its outliers.

        Returns:
            The description, or None if the plain path has no finite gradient to compare with.

        Raises:
            Unsupported: The two paths differ.
        """
        first = next(trials, None)
        if first is None:
            return None
        mismatch = None
        with self._preserve_state():
            for _, examples in trials:
                reference, plain = self._run_references(examples, step)
                if not math.isfinite(plain.loss + float(plain.gradients.sum())):
                    continue
                if not path.stages.num_captures:
                    self._replay(path, first.examples, step)
                replayed = reference.measure_errors(self._replay(path, examples, step))
                if not path.stages.num_captures:
                    raise Unsupported("the loss never calls model(features, lengths)")
                with errors_as_unsupported("the model"):
                    self._check_independence(path, examples, step)
                tolerance = _RELATIVE_TOLERANCE[self.precision]
                mismatch = reference.find_mismatch(replayed, plain, tolerance)
                if not mismatch:
                    distance = reference.describe(replayed)
                    return f"{distance}; the plain path's, {reference.describe(plain)}"
        if mismatch:
            raise Unsupported(f"a replay differs from the plain path in {mismatch}")
        return None

    def check_front_end(self, path: PackedPath, samples: Examples, features: Examples) -> None:
        """Raise `Unsupported` unless `path` turns `samples` into the workers' `features`."""
        with (
            errors_as_unsupported("the front end"),
            path.running(samples, 0, as_trial=True) as computed,
        ):
            actual = computed.features.padded(self.device)
            expected = features.features.padded(self.device)
        gap = math.inf
        if actual.shape == expected.shape:
            gap = float((actual - expected).abs().mean())
        if not gap < _FEATURE_TOLERANCE:
            raise Unsupported(f"the device's differ from theirs by {gap:.1g} on average")

    def _run_references(self, examples: Examples, step: int) -> tuple["_Reference", _Errors]:
        """Return the plain path's gradient in fp32, and its errors as it trains."""
        # Activation checkpointing lets these passes fit beside the graphs.
        with recomputing(True), _without_dropout(self.model):
            with _without_tf32():
                late_loss = self._run_pass(
                    examples.batch(self.device, step), "fp32", step_override=PROBE_STEP
                )
                loss = self._run_pass(examples.batch(self.device, step), "fp32")
            if abs(late_loss - loss) > _OUTPUT_TOLERANCE * abs(loss):
                raise Unsupported("the model's output depends on the step, which a graph freezes")
            reference = _Reference(self.model, self.optimization, loss)
            batch = examples.batch(self.device, step)
            nudged = replace(batch, features=batch.features * _NUDGE)
            return reference, reference.measure_errors(self._run_pass(nudged, self.precision))

    def _replay(self, path: PackedPath, examples: Examples, step: int) -> float:
        with errors_as_unsupported("the loss"), path.running(examples, step, as_trial=True):
            return self._run_pass(examples.batch(self.device, step), self.precision)

    def _run_pass(self, batch: Batch, precision: str, step_override: int | None = None) -> float:
        """Return the loss, after a backward pass. With `step_override`, only go forwards."""
        self.heartbeat()
        self.optimization.gradients.zero()
        seed_all(derive_seed(self.seed, "proof", *batch.ids), self.device)
        self.model.set_step(step_override or batch.step)
        with autocast(precision, self.device):
            loss = self.objective(self.model, batch).total
        if not step_override:  # The scale is one at which fp16 does not overflow.
            (loss * min(1.0, self.optimization.scale.factor)).backward()
        return float(loss.detach())

    def _check_independence(self, path: PackedPath, examples: Examples, step: int) -> None:
        """Raise `Unsupported` if one utterance's output changes with the others' features."""
        batch = examples.batch(self.device, step)
        middle = len(examples.ids) // 2
        outputs = []
        others = 1 - batch.features
        others[middle] = batch.features[middle]
        for features in (batch.features, others):
            with path.running(examples, step, as_trial=True), autocast(self.precision, self.device):
                leaves = tree_leaves(self.model(features, batch.feature_lengths))
            tensors = [x.arrange(x.logits) if isinstance(x, Deferred) else x for x in leaves]
            outputs.append([x[middle].detach().float() for x in tensors if x is not None])
        for before, after in zip(*outputs, strict=True):
            if (after - before).abs().max() > _OUTPUT_TOLERANCE * before.abs().max():
                raise Unsupported(
                    "an utterance's output depends on its neighbours, so some layer mixes frames "
                    "without knowing the packed layout"
                )

    @contextmanager
    def _preserve_state(self) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        if not self.model.training:
            self.model.train()
        try:
            yield
        finally:
            self.optimization.gradients.zero()
            for buffer, before in buffers:
                buffer.copy_(before)


class _Reference:
    """A copy on the host of the gradient that is in the buffer when this is made."""

    def __init__(self, model: SpeechModel, optimization: Optimization, loss: float) -> None:
        self._gradients = optimization.gradients
        frozen = optimization.frozen
        self._params = {name: x for name, x in model.named_parameters() if x not in frozen}
        self._loss = loss
        self._touched = self._gradients.touched
        self._norms = self._measure_norms()
        self._flat = self._gradients.flat.to("cpu", copy=True)

    def measure_errors(self, loss: float) -> _Errors:
        """Return the errors of `loss` and of the gradient in the buffer, which this overwrites."""
        flat = self._gradients.flat
        for piece, reference in zip(
            flat.split(_CHUNK_ELEMENTS), self._flat.split(_CHUNK_ELEMENTS), strict=True
        ):
            piece.sub_(reference.to(flat.device))
        return _Errors(abs(loss - self._loss), self._measure_norms(), self._gradients.touched)

    def find_mismatch(self, replayed: _Errors, plain: _Errors, tolerance: float) -> str | None:
        """Name what is too far off in `replayed`, given the `plain` path's errors, if anything."""
        names = list(self._params)
        total_norm = self._norms.norm()
        if not replayed.loss <= _ERROR_FACTOR * plain.loss + tolerance * abs(self._loss):
            return f"the loss, by {replayed.loss / max(abs(self._loss), 1e-30):.1%}"
        differing = replayed.touched ^ self._touched
        if differing:
            return f"whether {names[differing.bit_length() - 1]} gets a gradient"
        # A gradient that should be zero is all rounding, so each norm has a floor.
        sizes = self._norms.clamp(min=max(1e-3 * float(total_norm) / len(names) ** 0.5, 1e-30))
        usual = torch.maximum(plain.gradients, sizes * plain.gradients.norm() / sizes.norm())
        allowed = _ERROR_FACTOR * usual + tolerance * sizes
        excess = (replayed.gradients / allowed).nan_to_num(math.inf)
        worst = int(excess.argmax())
        if excess[worst] > 1:
            error = replayed.gradients[worst] / sizes[worst]
            return f"the gradient of {names[worst]}, by {error:.1%}"
        return None

    def describe(self, errors: _Errors) -> str:
        return f"within {errors.gradients.norm() / self._norms.norm().clamp(min=1e-30):.1e}"

    def _measure_norms(self) -> Tensor:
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
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
