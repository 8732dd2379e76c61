"""Muon (Jordan et al., 2024) for the matrices, and Adam for the rest, in one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

_MIN_MATRIX_SIDE = 16  # A narrower matrix has too few directions to balance.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAM_RMS = 0.2  # Matching the RMS of Adam's step lets one learning rate serve both.


class Muon(torch.optim.Optimizer):
    """An optimizer that moves each matrix along its orthogonalised momentum, and the rest by Adam.

    A convolution's weight counts as a matrix with a row for each output channel. torch's own Muon
    takes nothing but matrices, and works in bf16, which is slow on most CPUs. This one works in
    fp32. Vectors, and matrices narrower than 16, get Adam without decay.

    Args:
        params: The parameters, or dicts that define parameter groups.
        lr: The learning rate, for matrices and the rest alike.
        momentum: The decay rate of the matrices' Nesterov momentum.
        betas: The decay rates of Adam's moments.
        eps: The term that keeps Adam's denominator from zero.
        weight_decay: The decoupled weight decay, which only matrices get.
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
        """Update the parameters that have gradients. Return the loss of `closure`, if given."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            others = []
            for param in group["params"]:
                if param.grad is None:
                    continue
                if param.dim() > 1 and min(param.flatten(1).shape) >= _MIN_MATRIX_SIDE:
                    by_shape[param.shape].append(param)
                else:
                    others.append(param)
            for params in by_shape.values():
                self._step_matrices(params, group)
            if others:
                self._step_others(others, group)
        return loss

    def _step_matrices(self, params: list[Tensor], group: dict[str, Any]) -> None:
        gradients = _gradients(params)
        momenta = self._get_state(params, "momentum")
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        nesterov = torch.stack(torch._foreach_lerp(gradients, momenta, group["momentum"]))
        nesterov = nesterov.flatten(2)
        steps = _orthogonalise(nesterov).view(len(params), *params[0].shape).unbind()
        torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
        rate = group["lr"] * _ADAM_RMS * max(nesterov.shape[1:]) ** 0.5
        torch._foreach_add_(params, steps, alpha=-rate)

    def _step_others(self, params: list[Tensor], group: dict[str, Any]) -> None:
        means = self._get_state(params, "exp_avg")
        squares = self._get_state(params, "exp_avg_sq")
        steps = [self.state[each].setdefault("step", torch.zeros(())) for each in params]
        beta1, beta2 = group["betas"]
        adam(
            params,
            _gradients(params),
            means,
            squares,
            [],
            steps,
            foreach=True,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=0.0,
            eps=group["eps"],
            maximize=False,
        )

    def _get_state(self, params: list[Tensor], name: str) -> list[Tensor]:
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = torch.zeros_like(param)
        return [self.state[param][name] for param in params]


def _gradients(params: list[Tensor]) -> list[Tensor]:
    return [each.grad for each in params if each.grad is not None]


def _orthogonalise(x: Tensor) -> Tensor:
    """Bring the singular values of (matrices, rows, columns) near 1, by Newton-Schulz iteration."""
    if x.size(1) > x.size(2):
        return _orthogonalise(x.mT).mT.contiguous()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        square = x @ x.mT
        x = x.baddbmm(square.baddbmm(square, square, beta=b, alpha=c), x, beta=a)
    return x
