"""Muon (Jordan et al., 2024) for the matrices, and Adam for the rest, in one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

_NARROWEST = 16  # a matrix with fewer rows or columns has too few directions to balance
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAMS_RMS = 0.2  # about that of Adam's step, so that one learning rate serves both


class Muon(torch.optim.Optimizer):
    """A matrix moves along its momentum, once all singular values of that are made about equal.

    Only matrices have `weight_decay`; a convolution's weight is one with a row for each output.
    torch's own Muon takes nothing but matrices, and works in bf16, which is slow on most CPUs.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or not all(0 <= x < 1 for x in (momentum, *betas)):
            raise ValueError("momentum and betas must be from 0 to below 1, and none negative")
        options = {"momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **options})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            by_shape, others = defaultdict[torch.Size, list[Tensor]](list), list[Tensor]()
            for param in (each for each in group["params"] if each.grad is not None):
                is_matrix = param.dim() > 1 and min(param.flatten(1).shape) >= _NARROWEST
                (by_shape[param.shape] if is_matrix else others).append(param)
            for params in by_shape.values():
                self._step_matrices(params, group)
            if others:
                self._step_others(others, group)
        return loss

    def _step_matrices(self, params: list[Tensor], group: dict[str, Any]) -> None:
        gradients, momenta = _gradients(params), self._entries(params, "momentum")
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        ahead = torch.stack(torch._foreach_lerp(gradients, momenta, group["momentum"])).flatten(2)
        steps = _orthogonal(ahead).view(len(params), *params[0].shape).unbind()
        torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(
            params, steps, alpha=-group["lr"] * _ADAMS_RMS * max(ahead.shape[1:]) ** 0.5
        )

    def _step_others(self, params: list[Tensor], group: dict[str, Any]) -> None:
        means, squares = (self._entries(params, name) for name in ("exp_avg", "exp_avg_sq"))
        steps = [self.state[each].setdefault("step", torch.zeros(())) for each in params]
        options: dict[str, Any] = dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        options |= {"lr": group["lr"], "eps": group["eps"], "weight_decay": 0.0}
        options |= {"amsgrad": False, "maximize": False, "foreach": True}
        adam(params, _gradients(params), means, squares, [], steps, **options)

    def _entries(self, params: list[Tensor], name: str) -> list[Tensor]:
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = torch.zeros_like(param)
        return [self.state[param][name] for param in params]


def _gradients(params: list[Tensor]) -> list[Tensor]:
    return [each.grad for each in params if each.grad is not None]


def _orthogonal(x: Tensor) -> Tensor:
    """(matrices, rows, columns), by Newton and Schulz's iteration."""
    if x.size(1) > x.size(2):
        return _orthogonal(x.mT).mT.contiguous()
    x, (a, b, c) = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20), _QUINTIC
    for _ in range(_ITERATIONS):
        square = x @ x.mT
        x = x.baddbmm(square.baddbmm(square, square, beta=b, alpha=c), x, beta=a)
    return x
