"""All that lies between a backward pass and the new weights."""

from torch import nn

from asr_core.optim.build import OptimConfig, build_optimizer
from asr_core.optim.gradients import Gradients
from asr_core.optim.precision import LossScale
from asr_core.optim.schedules import Schedule, ScheduleConfig


class Optimization:
    """Takes all its memory when it is made, so that later only activations can fail to fit."""

    def __init__(
        self, model: nn.Module, optim: OptimConfig, schedule: ScheduleConfig, precision: str
    ) -> None:
        self.gradients = Gradients(model)
        self.optimizer = build_optimizer(model, optim)
        self.schedule = Schedule(schedule, optim.lr)
        self.scale = LossScale(precision)

    def step(self, gradient_factor: float, touched: int) -> dict[str, float]:
        """Move the parameters whose bits are set in `touched`; return the step's metrics."""
        self.gradients.keep_only(touched)
        self.gradients.flat.mul_(gradient_factor)
        metrics = {"lr": self.schedule.next_rate}
        for group in self.optimizer.param_groups:
            group["lr"] = metrics["lr"]
        self.optimizer.step()
        if self.scale.enabled:
            metrics["loss_scale"] = self.scale.value
        self.schedule.steps += 1
        self.scale.committed()
        return metrics
