"""All that lies between a backward pass and the new weights."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.layers.freezing import permanently_frozen
from asr_core.optim.average import MovingAverage
from asr_core.optim.build import OptimConfig, build_optimizer
from asr_core.optim.custom import CustomOptimizer
from asr_core.optim.gradients import Gradients
from asr_core.optim.precision import LossScale, tf32_products
from asr_core.optim.schedules import Factor, Schedule, ScheduleConfig, peak_rate, resolve_factor
from asr_core.optim.sharding import RunOnAllRanks, Shard
from asr_core.storage import state_dicts

BuildOptimizer = Callable[[Any], Optimizer | Sequence[Optimizer]]


class Optimization:
    """The gradient buffer, optimizer, schedule, loss scale and moving average of a run.

    All their memory is taken at once, so that later only activations can fail to fit.

    Args:
        model: The model, on its device.
        optim: The `optim.*` settings.
        schedule: The `schedule.*` settings.
        precision: "fp32", "bf16" or "fp16". Only the last has a loss scale. With the last two, the
            optimizer's matrix products use TF32 on a GPU.
        ema_decay: The decay of the moving average, or None for no average.
        build: The recipe's function from the model to its optimizers, in place of `optim`.
        factor: The recipe's schedule, in place of `schedule`.
        shards: The ranks among which the optimizer's state is sharded, or None to keep all of it.
    """

    def __init__(
        self,
        model: nn.Module,
        optim: OptimConfig,
        schedule: ScheduleConfig,
        *,
        precision: str,
        ema_decay: float | None = None,
        build: BuildOptimizer | None = None,
        factor: Factor | None = None,
        shards: Group | None = None,
    ) -> None:
        self.frozen = permanently_frozen(model)
        factor = resolve_factor(schedule, factor)
        if build and (optim.groups or optim.name == "custom"):
            key = "optim.groups" if optim.groups else "optim=custom"
            raise Refused(f"This recipe builds its own optimizer, and would ignore {key}. Drop it.")
        self.optimizer: Optimizer | CustomOptimizer
        if build or optim.name == "custom":
            if schedule.factor is not None and not factor:
                raise Refused("schedule.factor would replace your optimizer's lr. Drop it.")
            build = build or partial(build_optimizer, config=optim)
            self.optimizer = CustomOptimizer(model, partial(build, model), shards)
            self.name = self.optimizer.name
            self.gradients = self.optimizer.gradients
            self.shard = self.optimizer.shard
            self._parts = self.optimizer.parts
            self.schedule = Schedule(schedule, 1.0, factor)
            self._scales = [float(group["lr"]) for group in self.optimizer.param_groups]
            self.logged_scale = self._scales[0]
        else:
            trained = [param for param in model.parameters() if param not in self.frozen]
            self.name = optim.name
            self.gradients = Gradients(trained)
            self.shard = Shard(trained, shards)
            peak = optim.lr if factor else peak_rate(schedule, optim.lr)
            self.optimizer = build_optimizer(model, replace(optim, lr=peak), self.shard.local)
            self._parts = [self.optimizer]
            self.schedule = Schedule(schedule, peak, factor)
            self._scales = [group["lr_scale"] for group in self.optimizer.param_groups]
            self.logged_scale = 1.0
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self._rate = 0.0
        self.scale = LossScale(precision)
        self._uses_tf32 = precision != "fp32" and self.gradients.flat.is_cuda
        self.average = MovingAverage(model, ema_decay) if ema_decay else None

    @property
    def state_bytes(self) -> int:
        """The size of the optimizer's state on this rank, with any that is still to come."""
        states = [entries for part in self._parts for entries in part.state.values()]
        _, tensors = state_dicts.split(states, "The state")
        size = sum(tensor.nbytes for tensor in tensors.values())
        if isinstance(self.optimizer, CustomOptimizer):
            size += self.optimizer.reserved_bytes
        return size

    def set_rates(self) -> None:
        """Set each group's learning rate for the next step.

        Changes from outside that a resume could not repeat are refused here.
        """
        groups = self.optimizer.param_groups
        if [group["lr"] for group in groups] != self._rates:
            raise Refused(
                "The optimizer's groups or their lr have been changed from outside, which a resume "
                "could not repeat. Give start_training a `schedule` in place of a scheduler."
            )
        thawed = [name for param, name in self.frozen.items() if param.requires_grad]
        if thawed:
            raise Refused(
                f"{thawed[0]} was frozen for the whole run, and has no optimizer state. To thaw it "
                "later, freeze it with requires_grad_(False) alone. For a pretrained model's "
                "convolutions, also set model.freeze_feature_extractor=false."
            )
        self._rate = self.schedule.next_rate
        self._rates = [self._rate * scale for scale in self._scales]
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate

    def step(
        self,
        gradient_factor: float,
        touched: int,
        replayed: Callable[[int], None] | None = None,
        together: RunOnAllRanks = lambda work: work(),
    ) -> dict[str, float]:
        """Update the weights, the average and the schedule. Return `lr` and any `loss_scale`.

        Args:
            gradient_factor: The factor on the summed gradients, which normalises and clips them.
            touched: The bit mask of the parameters that have had a gradient on any rank.
            replayed: A replacement for the optimizer's own step, which is given that mask.
            together: A function that runs local work, and returns once all ranks have succeeded.
        """
        touched &= self.shard.bits
        self.gradients.keep_only(touched)
        self.gradients.flat.mul_(gradient_factor)
        self.shard.pool_gradient_norms(self._parts, together)
        with tf32_products() if self._uses_tf32 else nullcontext():
            together(partial(replayed, touched) if replayed else self.optimizer.step)
        self.shard.broadcast_weights()
        if self.average:
            self.average.update()
        metrics = {"lr": self._rate * self.logged_scale}
        if self.scale.enabled:
            metrics["loss_scale"] = self.scale.value
        self.schedule.steps += 1
        self.scale.record_update()
        return metrics
