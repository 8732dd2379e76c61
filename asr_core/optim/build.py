"""The `optim` settings, and optimizers whose state exists before the first batch."""

import math
from dataclasses import asdict, dataclass, field

import torch
from torch import nn

from asr_core.errors import Refused, require, require_choice, require_not_negative, require_positive
from asr_core.optim import madam

_MADAM = ("grad_norm_buffer_size", "limit_grad_factor", "min_target_rms", "l2", "l2_period")
_ADAM = ("weight_decay", "amsgrad")
OPTIMIZER_KEYS = {"adam": _ADAM, "adamw": _ADAM, "madam": _MADAM}


@dataclass
class OptimConfig:
    name: str = "adam"
    lr: float = 5e-4  # the schedule's peak
    betas: list[float] = field(default_factory=lambda: [0.9, 0.98])
    eps: float = 1e-9
    weight_decay: float = 0.0
    amsgrad: bool = False
    grad_norm_buffer_size: int = 8
    limit_grad_factor: float = math.inf
    min_target_rms: float = 0.05
    l2: bool = True
    l2_period: int = 1

    def __post_init__(self) -> None:
        require_choice("optim.name", self.name, OPTIMIZER_KEYS)
        require_not_negative("optim", self, "weight_decay")
        require_positive("optim", self, "eps")
        require(self.lr < 1e30, "optim.lr", self.lr, "finite in float32")
        try:
            madam.check_options(asdict(self))
        except ValueError as error:
            raise Refused(f"optim.{error}") from error


def build_optimizer(model: nn.Module, config: OptimConfig) -> torch.optim.Optimizer:
    """Frozen parameters get their state too, so that unfreezing them needs no new memory."""
    parameters = list(model.parameters())
    options = {key: getattr(config, key) for key in ("lr", "eps", *OPTIMIZER_KEYS[config.name])}
    options["betas"] = tuple(config.betas)
    if config.name == "madam":
        stacked = madam.Madam(parameters, **options)
        madam.allocate(stacked)
        return stacked
    # The fused kernels work in place, so the step has nothing to allocate.
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    optimizer = kind(parameters, fused=True, **options)
    moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * config.amsgrad
    for param in parameters:
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        optimizer.state[param] = {"step": step} | {key: torch.zeros_like(param) for key in moments}
    return optimizer
