"""Madam (Povey, 2021): Adam that holds each weight matrix near its first RMS."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr_core.optim.shrinkage import shrink_

_FATAL_NON_FINITE_STEPS = 20
_EMPTY = -1.0  # a slot of the history without a squared norm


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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has cast the state to its parameter's dtype, which may be too narrow for it.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, param in zip(saved["params"], group["params"], strict=True):
                if key in state_dict["state"]:
                    self.state[param] = new_state(param, group)
                    for name, value in self.state[param].items():
                        value.copy_(state_dict["state"][key][name])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            active = [param for param in group["params"] if param.grad is not None]
            if any(param.grad.is_sparse for param in active):
                raise RuntimeError("Madam does not support sparse gradients.")
            for param in active:
                if not self.state[param]:
                    self.state[param] = new_state(param, group)
            if active and (scale := self._gradient_scale(active, group)) is not None:
                for param in active:
                    self._update(param, scale, group)
        return loss

    def _gradient_scale(self, active: list[Any], group: dict[str, Any]) -> float | None:
        """The limiter's factor for the group's gradients, or None to skip the step."""
        states = [self.state[param] for param in active]
        norms = [torch.linalg.vector_norm(param.grad, dtype=_wide(param)) for param in active]
        # The step's one wait for the device.
        squares = torch.stack([n.to(norms[0].device) for n in norms]).cpu().double() ** 2
        total = float(squares.sum())
        if not math.isfinite(total):
            for state in states:
                state["non_finite_steps"] += 1
            if max(int(state["non_finite_steps"]) for state in states) >= _FATAL_NON_FINITE_STEPS:
                raise FloatingPointError(
                    f"Madam has met {_FATAL_NON_FINITE_STEPS} non-finite gradients: "
                    "the model has diverged. Lower the learning rate."
                )
        if math.isinf(group["limit_grad_factor"]):
            return 1.0 if math.isfinite(total) else None

        history = torch.stack([state["grad_norm_history"] for state in states])
        filled = (history != _EMPTY).sum(dim=1)
        means = torch.where(filled > 0, history.clamp(min=0).sum(dim=1) / filled, squares)
        allowed = group["limit_grad_factor"] ** 2 * float(means.sum())
        # A history of zeros allows nothing, and scaling by it would stop learning for good.
        shrink = allowed / total if 0 < allowed < total else 1.0
        for state, square in zip(states, squares.tolist(), strict=True):
            slot = int(state["step"]) % history.size(1)
            state["grad_norm_history"][slot] = shrink * square if math.isfinite(total) else _EMPTY
        return math.sqrt(shrink) if math.isfinite(total) else 0.0

    def _update(self, param: Any, scale: float, group: dict[str, Any]) -> None:
        state = self.state[param]
        mean, variance = state["exp_avg"], state["exp_avg_sq"]
        x, grad = param.to(mean.dtype), param.grad.to(mean.dtype)
        if scale != 1:
            grad = grad * scale if scale else torch.zeros_like(grad)
        state["step"] += 1
        step = int(state["step"])
        if step == 1:
            rms = torch.linalg.vector_norm(x) / math.sqrt(max(1, x.numel()))
            state["target_rms"].copy_(rms.clamp(min=group["min_target_rms"]))

        beta1, beta2 = group["betas"]
        rate, period = group["lr"] / (1 - beta1**step), group["l2_period"]
        shrinks = group["l2"] and x.dim() >= 2 and step % period == 0 and rate > 0
        noise = grad - mean if shrinks else None
        mean.lerp_(grad, 1 - beta1)
        variance.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = variance.sqrt().mul_((1 - beta2**step) ** -0.5).add_(group["eps"])
        if noise is not None:
            gain = rate * period * (1 + beta1) / 4 / state["target_rms"].double() ** 2
            shrink_(x, noise.div_(denominator), gain, rate, group["eps"])
        x.addcdiv_(mean, denominator, value=-rate)
        if x.dtype != param.dtype:
            param.copy_(x)


def new_state(param: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
    """A tensor's state before its first step, which is when `target_rms` gets its value."""
    slots = group["grad_norm_buffer_size"]
    return {
        "step": torch.zeros((), dtype=torch.int64),
        "non_finite_steps": torch.zeros((), dtype=torch.int64),
        "grad_norm_history": torch.full((slots,), _EMPTY, dtype=torch.float64),
        "target_rms": torch.zeros((), dtype=_wide(param), device=param.device),
        "exp_avg": torch.zeros_like(param, dtype=_wide(param)),
        "exp_avg_sq": torch.zeros_like(param, dtype=_wide(param)),
    }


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


def _wide(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)
