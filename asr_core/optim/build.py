"""The `optim` settings, and optimizers whose state exists before the first batch."""

import math
from collections.abc import Container
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.errors import Refused, require, require_choice, require_not_negative, require_positive
from asr_core.optim import madam
from asr_core.optim.groups import GroupConfig, parameter_groups
from asr_core.optim.scaled_adam import ScaledAdam
from asr_core.optim.targets import resolve_target

_MOMENT_KEYS = ("betas", "eps")
_MADAM_KEYS = ("grad_norm_buffer_size", "limit_grad_factor", "min_target_rms", "l2", "l2_period")
_ADAM_KEYS = (*_MOMENT_KEYS, "weight_decay", "amsgrad")
OPTIMIZER_KEYS = {
    "adam": _ADAM_KEYS,
    "adamw": _ADAM_KEYS,
    "madam": (*_MOMENT_KEYS, *_MADAM_KEYS),
    "scaled_adam": (*_MOMENT_KEYS, "clipping_scale", "min_rms"),
    "custom": ("target", "args"),
}


@dataclass
class OptimConfig:
    """The optimizer, which a command chooses with `optim=NAME`.

    A key that the chosen optimizer does not use is refused.

    Attributes:
        name: The kind of optimizer. Choose it with `optim=NAME`, which also sets that optimizer's
            defaults.
        lr (learning rate): The peak learning rate, which the schedule multiplies. `schedule.factor`
            replaces it. ScaledAdam's is relative to each tensor's size, as icefall's `base_lr`, so
            it takes none that a preset has for another optimizer, and the other way round.
        betas (factors for each update): The decay of the first and of the second moment.
        eps (number): What is added to the denominator.
        weight_decay (factor): An L2 penalty with `optim=adam`, and decoupled weight decay with
            `optim=adamw`.
        amsgrad: Whether to divide by the largest second moment so far (AMSGrad).
        grad_norm_buffer_size (updates): How many recent gradient norms Madam's limiter averages.
        limit_grad_factor (factor): Madam's limiter scales a gradient down to this many times the
            root mean square of its recent norms. `.inf` turns it off.
        min_target_rms (root mean square): The least size towards which Madam's shrinkage holds a
            tensor.
        l2: Whether Madam shrinks weights at all.
        l2_period (updates): The interval between Madam's shrinkages. A longer one is cheaper.
        clipping_scale (factor): ScaledAdam clips a gradient to this many times the median of its
            last 100 norms. `null` turns that off.
        min_rms (root mean square): ScaledAdam steps a smaller tensor as if it had this size. With
            icefall's 1e-5, one that starts at zero, as in LoRA or a new head, would hardly learn.
        target: The dotted name of a torch optimizer's class, which may be in a file beside the
            recipe.
        args: Further arguments of that class, or of Muon with `optim=muon`, as in
            `optim.args.momentum=0.9`.
        groups: Parameter groups, as in `[{match:'*.bias',weight_decay:0}]`. Each has `match`, a
            glob over the parameters' names, and may have `lr_scale` and `weight_decay`. The first
            match wins, and a glob that matches nothing is refused.
    """

    name: str = "adam"
    lr: float = 5e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.98])
    eps: float = 1e-9
    weight_decay: float = 0.0
    amsgrad: bool = False
    grad_norm_buffer_size: int = 8
    limit_grad_factor: float = math.inf
    min_target_rms: float = 0.05
    l2: bool = True
    l2_period: int = 1
    target: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    groups: list[GroupConfig] = field(default_factory=list)
    clipping_scale: float | None = 2.0
    min_rms: float = 0.01

    def __post_init__(self) -> None:
        require_choice("optim.name", self.name, OPTIMIZER_KEYS)
        require_not_negative("optim", self, "weight_decay")
        require_positive("optim", self, "eps", "clipping_scale", "min_rms")
        require(self.lr < 1e30, "optim.lr", self.lr, "finite in float32")
        has_target = self.name != "custom" or bool(self.target)
        require(has_target, "optim.target", "null", "a class's dotted name, as optim=custom")
        require("lr" not in self.args, "optim.args.lr", self.args.get("lr"), "given as optim.lr")
        try:
            madam.check_options(asdict(self))
        except ValueError as error:
            raise Refused(f"optim.{error}") from error


def build_optimizer(
    model: nn.Module, config: OptimConfig, local: Container[Tensor] | None = None
) -> torch.optim.Optimizer:
    """Return the optimizer that `config` chooses for `model`.

    The built-in ones allocate their state at once: for the parameters of this rank's shard if
    `local` has them, or else for all.
    """
    groups = parameter_groups(model, config.groups, config.lr)
    if config.name == "custom":
        optimizer = _build_custom(groups, config)
    else:
        optimizer = _build_builtin(groups, config, local)
    sets_decay = any("weight_decay" in group for group in groups)
    if sets_decay and "weight_decay" not in optimizer.defaults:
        raise Refused(f"{type(optimizer).__name__} has no weight_decay. Drop it from optim.groups.")
    return optimizer


def _build_builtin(
    groups: list[dict[str, Any]], config: OptimConfig, local: Container[Tensor] | None
) -> torch.optim.Optimizer:
    options = {key: getattr(config, key) for key in ("lr", *OPTIMIZER_KEYS[config.name])}
    options["betas"] = tuple(config.betas)
    if config.name == "madam":
        stacked = madam.Madam(groups, **options)
        madam.allocate(stacked, local)
        return stacked
    if config.name == "scaled_adam":
        scaled = ScaledAdam(groups, **options)
        scaled.allocate(local)
        return scaled
    # The fused kernels work in place, so the step has nothing to allocate.
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    optimizer = kind(groups, fused=True, **options)
    moments = ["exp_avg", "exp_avg_sq"]
    if config.amsgrad:
        moments.append("max_exp_avg_sq")
    for group in groups:
        for param in group["params"]:
            if local is None or param in local:
                state = {"step": torch.zeros((), dtype=torch.float32, device=param.device)}
                optimizer.state[param] = state | {key: torch.zeros_like(param) for key in moments}
    return optimizer


def _build_custom(groups: list[dict[str, Any]], config: OptimConfig) -> torch.optim.Optimizer:
    kind = resolve_target("optim.target", config.target or "")
    params = groups if config.groups or len(groups) > 1 else groups[0]["params"]
    try:
        optimizer = kind(params, lr=config.lr, **config.args)
    except (TypeError, ValueError) as error:
        raise Refused(
            f"optim.target={config.target} does not take the model's parameters with "
            f"optim.lr={config.lr} and optim.args={config.args}: {error}"
        ) from error
    require(
        isinstance(optimizer, torch.optim.Optimizer), "optim.target", config.target, "an optimizer"
    )
    return optimizer
