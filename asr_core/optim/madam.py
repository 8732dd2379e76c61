"""Madam (Povey, 2021): Adam that holds each weight matrix near its first RMS."""

import math
from collections.abc import Callable, Container, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr_core.kernels.moments import Moments, advance_
from asr_core.optim.shrinkage import shrink_
from asr_core.optim.stacks import EMPTY, Stack, Stacks

_FATAL_NON_FINITE_STEPS = 20
Coefficients = Sequence[Any]  # floats, or tensors without dimensions
NormSums = Sequence[float]  # a group's squared gradient norm, and its recent mean


class Madam(torch.optim.Optimizer):
    """Adam, plus a shrinkage that cancels the growth which gradient noise causes.

    This is Daniel Povey's optimizer of 2021 from icefall. The defaults are the original's, whereas
    `optim=madam` takes those of the `optim` keys.

    The shrinkage is for tensors with two or more axes. At its first step a tensor x gets a target
    RMS s: its own, or `min_target_rms` if that is more. The gradient's noise is Z = (g - m) / D,
    where m is the first moment from before the step, and D is Adam's denominator. Y is x multiplied
    by Z's Gram matrix along each of its n axes that are longer than 1. With r for the learning rate
    over 1 - beta1^t, every T = `l2_period` steps x loses a r U, where

        U = Y r T (1 + beta1) / (4 s^2) / (|Z|^(2n - 2) + eps)
        a = min(1, r <x, U> / (r^2 |U|^2 + eps))

    The limiter scales a group's gradient down to `limit_grad_factor` times the root mean square of
    its last norms, and counts a non-finite gradient as zero.

    Tensors of one shape are stepped together as a stack, of which each parameter's state is a view.
    A step allocates nothing large, since it works in scratch memory that is held from the start.
    In fp32 that is at most a third of the weights, but up to 16 MB for a small model and at most
    256 MB for a large one; or four to six times the largest tensor, if that is more.

    It differs from the original where that fails. Scalars get plain Adam, and a group without
    gradients is skipped. A first gradient of zero does not stop the limiter from learning. Without
    the limiter, a step with a non-finite gradient is skipped. The 20th such gradient raises
    `FloatingPointError`, by a count that is saved. `min_target_rms` must be above 0. Gradients and
    Python's random generator are left alone, and half-precision weights get float32 state.

    Args:
        params: The parameters, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: The term that keeps denominators from zero.
        grad_norm_buffer_size: The number of recent gradient norms that the limiter remembers.
        limit_grad_factor: Gradients are scaled down to this many times their recent norm.
            `math.inf` turns the limiter off.
        min_target_rms: The lowest target for a tensor's RMS.
        l2: Whether to shrink at all.
        l2_period: The number of steps between shrinkages, each of which is that much stronger.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        grad_norm_buffer_size: int = 8,
        limit_grad_factor: float = 2.0,
        min_target_rms: float = 0.05,
        l2: bool = True,
        l2_period: int = 1,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "grad_norm_buffer_size": grad_norm_buffer_size,
            "limit_grad_factor": limit_grad_factor,
            "min_target_rms": min_target_rms,
            "l2": l2,
            "l2_period": l2_period,
        }
        super().__init__(params, defaults)
        self._stacks = Stacks()
        self._pooled_sums: dict[int, NormSums] = {}  # by the id of the group

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stacks = Stacks()
        self._pooled_sums = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add `param_group`, after checking its options."""
        check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore `state_dict` into the stacks, without narrowing it to the parameters' dtype."""
        super().load_state_dict(state_dict)
        # torch has cast the state to its parameter's dtype, which may be too narrow for it.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, param in zip(saved["params"], group["params"], strict=True):
                if key in state_dict["state"]:
                    self.state[param] = dict(state_dict["state"][key])
            stateful = [param for param in group["params"] if self.state.get(param)]
            self._stacks.add(self.state, stateful, group["grad_norm_buffer_size"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients. Return the loss of `closure`, if given."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            stacks = self._active_stacks(group)
            scale = self._scale(stacks, group) if stacks else None
            if scale is not None:
                for stack in stacks:
                    self._update(stack, group, *_count_step(stack, scale, group))
        return loss

    @property
    def uses_norms(self) -> bool:
        """True if any group limits its gradient's norm."""
        return any(math.isfinite(group["limit_grad_factor"]) for group in self.param_groups)

    def shard_sums(self) -> list[NormSums]:
        """Return the sums of each group over this rank's gradients, for `set_pooled_sums`."""
        by_group = map(self._active_stacks, self.param_groups)
        return [_norm_sums(x, _squared_norms(x)) if x else (0, 0) for x in by_group]

    def set_pooled_sums(self, by_rank: Sequence[Sequence[NormSums]]) -> None:
        """Make the limiter judge all shards together in the next step, by each rank's sums."""
        totals = np.sum(by_rank, axis=0).tolist()
        self._pooled_sums = dict(zip(map(id, self.param_groups), totals, strict=True))

    def _scale(self, stacks: list[Stack], group: dict[str, Any]) -> float | None:
        return _gradient_scale(stacks, group, self._pooled_sums.pop(id(group), None))

    def _active_stacks(self, group: dict[str, Any]) -> list[Stack]:
        active = [param for param in group["params"] if param.grad is not None]
        if any(param.grad.is_sparse for param in active):
            raise RuntimeError("Madam does not support sparse gradients.")
        self._stacks.add(self.state, active, group["grad_norm_buffer_size"])
        return list(self._stacks.select(active))

    def _update(
        self, stack: Stack, group: dict[str, Any], form: "UpdateKind", coefficients: Coefficients
    ) -> None:
        """Do the device's part of a stack's step, with the coefficients from `_count_step`."""
        scale, rate, correction, gain = coefficients
        mean = stack.exp_avg
        scratch = self._stacks.scratch(stack)
        x, grad, denominator = (buffer.view_as(mean) for buffer in scratch[:3])
        torch.stack(stack.params, out=x)
        if form.has_gradient:
            torch.stack(_gradients(stack), out=grad)
            if form.is_scaled:
                grad.mul_(scale)
        else:
            grad.zero_()
        if form.is_first:
            size = stack.params[0].numel()
            norms = torch.linalg.vector_norm(x.view(len(x), size), dim=1)
            rms = norms / math.sqrt(max(1, size))
            torch.clamp(rms, min=group["min_target_rms"], out=stack.target_rms)

        moments = Moments(grad, mean, stack.exp_avg_sq, denominator)
        advance_(moments, correction, group["betas"], group["eps"])
        if form.shrinks:
            shrink_(x, grad, stack.target_rms, scratch[3:], gain, group["eps"])
        if isinstance(rate, Tensor):
            x.addcdiv_(mean, denominator.div_(rate), value=-1)
        else:
            x.addcdiv_(mean, denominator, value=-rate)
        torch._foreach_copy_(stack.params, x.unbind())


class UpdateKind(NamedTuple):
    """The flags that decide which operations a stack's update has."""

    has_gradient: bool
    is_scaled: bool
    is_first: bool
    shrinks: bool


class StackUpdate(NamedTuple):
    """The update of one stack, without the coefficients that change from step to step."""

    stack: Stack
    group: dict[str, Any]
    kind: UpdateKind


class Planner:
    """Madam's step in two halves, so that the device's half can be captured and replayed.

    The gradients must be finite, and all of the optimizer's steps must go through this object.
    """

    def __init__(self, optimizer: Madam) -> None:
        self._optimizer = optimizer
        self._stacks: list[list[Stack]] = []
        self._touched: int | None = None

    def next_step(self, touched: int) -> tuple[list[StackUpdate], list[Coefficients]]:
        """Do the host's half of a step. Return the moves, and the coefficients of each.

        `touched` is the bit mask of the parameters that have gradients.
        """
        groups = self._optimizer.param_groups
        if touched != self._touched:
            self._stacks = [self._optimizer._active_stacks(group) for group in groups]
            self._touched = touched
        moves = []
        coefficients = []
        for group, stacks in zip(groups, self._stacks, strict=True):
            is_limited = bool(stacks) and math.isfinite(group["limit_grad_factor"])
            scale = self._optimizer._scale(stacks, group) if is_limited else 1.0
            for stack in stacks:
                form, values = _count_step(stack, scale or 0.0, group)
                moves.append(StackUpdate(stack, group, form._replace(is_scaled=is_limited)))
                coefficients.append(values)
        return moves, coefficients

    def apply(self, move: StackUpdate, coefficients: Tensor) -> None:
        """Do the device's half of `move`, with its `coefficients` as a tensor of shape (4,)."""
        self._optimizer._update(*move, coefficients.unbind())


def _count_step(
    stack: Stack, scale: float, group: dict[str, Any]
) -> tuple[UpdateKind, Coefficients]:
    """Count a step. Return its kind, and its scale, rate, variance correction and gain."""
    steps = stack.step.numpy()
    steps += 1
    step = int(steps[0])
    beta1, beta2 = group["betas"]
    period = group["l2_period"]
    rate = float(group["lr"]) / (1 - beta1**step)
    shape = stack.params[0].shape
    shrinks = group["l2"] and len(shape) > 1 and 0 not in shape and step % period == 0 and rate > 0
    gain = rate**2 * period * (1 + beta1) / 4
    form = UpdateKind(
        has_gradient=scale != 0, is_scaled=scale != 1, is_first=step == 1, shrinks=shrinks
    )
    return form, (scale, rate, (1 - beta2**step) ** -0.5, gain)


def allocate(optimizer: Madam, only: Container[Tensor] | None = None) -> None:
    """Allocate all the memory that the steps of `optimizer` will need, for `only` those if given.

    Parameters that are frozen for now get their state too.
    """
    for group in optimizer.param_groups:
        params = [param for param in group["params"] if only is None or param in only]
        optimizer._stacks.add(optimizer.state, params, group["grad_norm_buffer_size"])


def _gradients(stack: Stack) -> list[Any]:
    return [param.grad for param in stack.params]


def _gradient_scale(
    stacks: list[Stack], group: dict[str, Any], pooled: NormSums | None
) -> float | None:
    """Return the limiter's factor for the group's gradients, or None to skip the step."""
    squares = _squared_norms(stacks)
    total = float(squares.sum())
    if not math.isfinite(total):
        counts = [stack.non_finite_steps.add_(1) for stack in stacks]
        if torch.cat(counts).max() >= _FATAL_NON_FINITE_STEPS:
            raise FloatingPointError(
                f"Madam has met {_FATAL_NON_FINITE_STEPS} non-finite gradients: "
                "the model has diverged. Lower the learning rate."
            )
    if math.isinf(group["limit_grad_factor"]):
        return 1.0 if math.isfinite(total) else None

    total, recent = pooled or _norm_sums(stacks, squares)
    allowed = group["limit_grad_factor"] ** 2 * recent
    # A history of zeros allows nothing, and scaling by it would stop learning for good.
    shrink = allowed / total if 0 < allowed < total else 1.0
    recorded = shrink * squares if math.isfinite(total) else np.full_like(squares, EMPTY)
    for stack in stacks:
        rows = stack.grad_norm_history.numpy()
        slot = stack.step.numpy()[0] % rows.shape[1]
        rows[:, slot] = recorded[: len(rows)]
        recorded = recorded[len(rows) :]
    return math.sqrt(shrink) if math.isfinite(total) else 0.0


def _norm_sums(stacks: list[Stack], squares: np.ndarray) -> NormSums:
    history = np.concatenate([stack.grad_norm_history.numpy() for stack in stacks])
    filled = (history != EMPTY).sum(axis=1)
    means = np.where(filled, history.clip(min=0).sum(axis=1) / filled.clip(min=1), squares)
    return float(squares.sum()), float(means.sum())


def _squared_norms(stacks: list[Stack]) -> np.ndarray:
    """Return each gradient's squared norm on the host. This is the step's one synchronisation."""
    norms: list[Tensor] = []
    for (_, dtype), alike in groupby(stacks, lambda x: (x.exp_avg.device, x.exp_avg.dtype)):
        gradients = [gradient for stack in alike for gradient in _gradients(stack)]
        norms.append(torch.stack(torch._foreach_norm(gradients, 2, dtype=dtype)))
    return np.concatenate([each.cpu().numpy() for each in norms], dtype=np.float64) ** 2


def check_options(options: dict[str, Any]) -> None:
    """Raise a `ValueError` that names the first of Madam's `options` that is out of range."""
    rules: dict[str, tuple[Callable[[Any], bool], str]] = {
        "lr": (lambda v: 0 <= v < math.inf, "0 or more"),
        "betas": (
            lambda v: len(v) == 2 and all(0 <= b < 1 for b in v),
            "two numbers in [0, 1)",
        ),
        "eps": (lambda v: 0 <= v < math.inf, "0 or more"),
        "grad_norm_buffer_size": (lambda v: isinstance(v, int) and v >= 2, "an integer from 2 up"),
        "limit_grad_factor": (lambda v: v > 1, "above 1"),
        "min_target_rms": (lambda v: 0 < v < math.inf, "above 0"),
        "l2_period": (lambda v: isinstance(v, int) and v >= 1, "an integer from 1 up"),
    }
    for name, (is_valid, expected) in rules.items():
        if not is_valid(options[name]):
            raise ValueError(f"{name}={options[name]} is not allowed: it must be {expected}.")
