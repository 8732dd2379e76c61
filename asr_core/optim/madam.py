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
Numbers = Sequence[Any]  # floats, or tensors without dimensions
Sums = Sequence[float]  # the squared norm of a group's gradient, and what it has been lately


class Madam(torch.optim.Optimizer):
    """Adam, plus a shrinkage that cancels the growth which gradient noise causes.

    Scalars and vectors get plain Adam. `docs/optimizers.md` has the mathematics.

    Args:
        grad_norm_buffer_size: how many recent gradient norms the limiter remembers.
        limit_grad_factor: gradients are scaled down to this many times their recent norm;
            `math.inf` turns the limiter off.
        min_target_rms: the least target for a tensor's RMS.
        l2: whether to shrink at all.
        l2_period: shrink only at every so many steps, and by as much more.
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
        self._stacks, self._pooled = Stacks(), dict[int, Sums]()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stacks, self._pooled = Stacks(), {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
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
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            stacks = self._active_stacks(group)
            if stacks and (scale := self._scale(stacks, group)) is not None:
                for stack in stacks:
                    self._update(stack, group, *_advance(stack, scale, group))
        return loss

    def _scale(self, stacks: list[Stack], group: dict[str, Any]) -> float | None:
        return _gradient_scale(stacks, group, self._pooled.pop(id(group), None))

    def _active_stacks(self, group: dict[str, Any]) -> list[Stack]:
        active = [param for param in group["params"] if param.grad is not None]
        if any(param.grad.is_sparse for param in active):
            raise RuntimeError("Madam does not support sparse gradients.")
        self._stacks.add(self.state, active, group["grad_norm_buffer_size"])
        return list(self._stacks.of(active))

    def _update(self, stack: Stack, group: dict[str, Any], form: "Form", numbers: Numbers) -> None:
        """All that happens on the device. The `numbers` are as `_advance` gives them."""
        scale, rate, correction, gain = numbers
        mean, variance, scratch = stack.exp_avg, stack.exp_avg_sq, self._stacks.scratch(stack)
        x, grad, denominator = (buffer.view_as(mean) for buffer in scratch[:3])
        torch.stack(stack.params, out=x)
        if form.has_gradient:
            torch.stack(_gradients(stack), out=grad)
            if form.is_scaled:
                grad.mul_(scale)
        else:
            grad.zero_()
        if form.is_first:
            size, least = stack.params[0].numel(), group["min_target_rms"]
            norms = torch.linalg.vector_norm(x.view(len(x), size), dim=1)
            torch.clamp(norms / math.sqrt(max(1, size)), min=least, out=stack.target_rms)

        moments = Moments(grad, mean, variance, denominator)
        advance_(moments, correction, group["betas"], group["eps"])
        if form.shrinks:
            shrink_(x, grad, stack.target_rms, scratch[3:], gain, group["eps"])
        if isinstance(rate, Tensor):
            x.addcdiv_(mean, denominator.div_(rate), value=-1)
        else:
            x.addcdiv_(mean, denominator, value=-rate)
        torch._foreach_copy_(stack.params, x.unbind())


class Form(NamedTuple):
    """Which operations a stack's update has."""

    has_gradient: bool
    is_scaled: bool
    is_first: bool
    shrinks: bool


class Move(NamedTuple):
    stack: Stack
    group: dict[str, Any]
    form: Form


class Planner:
    """Madam's step in two halves, so that the device's half can be recorded and replayed.

    The gradients must be finite, and no step may go past this.
    """

    def __init__(self, optimizer: Madam) -> None:
        self._optimizer = optimizer
        self._stacks: list[list[Stack]] = []
        self._touched: int | None = None

    def next_step(self, touched: int) -> tuple[list[Move], list[Numbers]]:
        """`touched` changes when other parameters have gradients."""
        groups, moves, numbers = self._optimizer.param_groups, [], []
        if touched != self._touched:
            self._stacks, self._touched = list(map(self._optimizer._active_stacks, groups)), touched
        for group, stacks in zip(groups, self._stacks, strict=True):
            is_limited = bool(stacks) and math.isfinite(group["limit_grad_factor"])
            scale = self._optimizer._scale(stacks, group) if is_limited else 1.0
            for stack in stacks:
                form, values = _advance(stack, scale or 0.0, group)
                moves.append(Move(stack, group, form._replace(is_scaled=is_limited)))
                numbers.append(values)
        return moves, numbers

    def carry_out(self, move: Move, numbers: Tensor) -> None:
        self._optimizer._update(*move, numbers.unbind())


def _advance(stack: Stack, scale: float, group: dict[str, Any]) -> tuple[Form, Numbers]:
    """Count a step; return its form, and its scale, rate, correction of the variance and gain."""
    steps = stack.step.numpy()
    steps += 1
    step, (beta1, beta2), period = int(steps[0]), group["betas"], group["l2_period"]
    rate, shape = float(group["lr"]) / (1 - beta1**step), stack.params[0].shape
    shrinks = group["l2"] and len(shape) > 1 and 0 not in shape and step % period == 0 and rate > 0
    gain = rate**2 * period * (1 + beta1) / 4
    form = Form(scale != 0, scale != 1, step == 1, shrinks)
    return form, (scale, rate, (1 - beta2**step) ** -0.5, gain)


def allocate(optimizer: Madam, only: Container[Tensor] | None = None) -> None:
    """Take now all the memory that steps will need, also for parameters that are frozen."""
    for group in optimizer.param_groups:
        params = [param for param in group["params"] if only is None or param in only]
        optimizer._stacks.add(optimizer.state, params, group["grad_norm_buffer_size"])


def is_limited(optimizer: Madam) -> bool:
    return any(math.isfinite(group["limit_grad_factor"]) for group in optimizer.param_groups)


def limiter_sums(optimizer: Madam) -> list[Sums]:
    """For each group, over the parameters that have gradients here."""
    by_group = map(optimizer._active_stacks, optimizer.param_groups)
    return [_sums(stacks, _squared_norms(stacks)) if stacks else (0, 0) for stacks in by_group]


def take_sums(optimizer: Madam, by_rank: list[list[Sums]]) -> None:
    """For the next step, in which the limiter is to judge all ranks' parameters together."""
    totals = np.sum(by_rank, axis=0).tolist()
    optimizer._pooled = dict(zip(map(id, optimizer.param_groups), totals, strict=True))


def _gradients(stack: Stack) -> list[Any]:
    return [param.grad for param in stack.params]


def _gradient_scale(
    stacks: list[Stack], group: dict[str, Any], pooled: Sums | None
) -> float | None:
    """The limiter's factor for the group's gradients, or None to skip the step."""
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

    total, usual = pooled or _sums(stacks, squares)
    allowed = group["limit_grad_factor"] ** 2 * usual
    # A history of zeros allows nothing, and scaling by it would stop learning for good.
    shrink = allowed / total if 0 < allowed < total else 1.0
    kept = shrink * squares if math.isfinite(total) else np.full_like(squares, EMPTY)
    for stack in stacks:
        rows = stack.grad_norm_history.numpy()
        slot = stack.step.numpy()[0] % rows.shape[1]
        rows[:, slot], kept = kept[: len(rows)], kept[len(rows) :]
    return math.sqrt(shrink) if math.isfinite(total) else 0.0


def _sums(stacks: list[Stack], squares: np.ndarray) -> Sums:
    history = np.concatenate([stack.grad_norm_history.numpy() for stack in stacks])
    filled = (history != EMPTY).sum(axis=1)
    means = np.where(filled, history.clip(min=0).sum(axis=1) / filled.clip(min=1), squares)
    return float(squares.sum()), float(means.sum())


def _squared_norms(stacks: list[Stack]) -> np.ndarray:
    """Of each gradient, on the host. This is the step's one wait for the device."""
    norms: list[Tensor] = []
    for (_, dtype), alike in groupby(stacks, lambda x: (x.exp_avg.device, x.exp_avg.dtype)):
        gradients = [gradient for stack in alike for gradient in _gradients(stack)]
        norms.append(torch.stack(torch._foreach_norm(gradients, 2, dtype=dtype)))
    return np.concatenate([each.cpu().numpy() for each in norms], dtype=np.float64) ** 2


def check_options(options: dict[str, Any]) -> None:
    rules: dict[str, tuple[Callable[[Any], bool], str]] = {
        "lr": (lambda v: 0 <= v < math.inf, "0 or more"),
        "betas": (lambda v: len(v) == 2 and all(0 <= b < 1 for b in v), "two numbers in [0, 1)"),
        "eps": (lambda v: 0 <= v < math.inf, "0 or more"),
        "grad_norm_buffer_size": (lambda v: isinstance(v, int) and v >= 2, "an integer from 2 up"),
        "limit_grad_factor": (lambda v: v > 1, "above 1"),
        "min_target_rms": (lambda v: 0 < v < math.inf, "above 0"),
        "l2_period": (lambda v: isinstance(v, int) and v >= 1, "an integer from 1 up"),
    }
    for name, (holds, expected) in rules.items():
        if not holds(options[name]):
            raise ValueError(f"{name}={options[name]} is not allowed: it must be {expected}.")
