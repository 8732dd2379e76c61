"""All that updates change, and so all that a checkpoint must hold beside the run's progress."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from asr_core import trees
from asr_core.checkpoint import own_state, tensors
from asr_core.layers import SpeechModel
from asr_core.optim.optimization import Optimization
from asr_core.optim.own import OwnOptimizer
from asr_core.stored.format import EMA, EXTRA, Checkpoint, Contents
from asr_core.trainer.extra_state import ExtraState


@dataclass(frozen=True)
class Trained:
    model: SpeechModel
    optimization: Optimization
    extra: ExtraState

    def contents(self, state: dict[str, Any], attachments: dict[str, bytes]) -> Contents:
        optimization, more = self.optimization, {}
        state = state | {
            "schedule": optimization.schedule.state_dict(),
            "loss_scale": optimization.scale.state_dict(),
        }
        if isinstance(optimizer := optimization.optimizer, OwnOptimizer):
            state["optimizer"], moments = own_state.split_optimizer(optimizer)
            moments = trees.apart(moments)
        else:
            moments = tensors.optimizer_tensors(self.model, optimizer)
        if average := optimization.average:
            state["ema_updates"], more[EMA] = average.updates, average.tensors
        if self.extra.objects:
            state["extra"], extra_tensors = own_state.split_extras(self.extra.objects)
            more[EXTRA] = trees.apart(extra_tensors)
        return Contents(tensors.model_tensors(self.model), moments, state, attachments, more)

    def checksum(self) -> int:
        """Of what must be alike on all ranks. Buffers need not be: BatchNorm's are not."""
        extra = own_state.split_extras(self.extra.objects)[1]
        return tensors.checksum([*self.model.parameters(), *extra.values()])

    def load(self, checkpoint: Checkpoint, fresh: Collection[str]) -> list[str]:
        """All that reset_optimizer would drop, but for `fresh` parameters; return the repairs."""
        optimization, device = self.optimization, self.optimization.gradients.flat.device
        if isinstance(optimizer := optimization.optimizer, OwnOptimizer):
            repairs = own_state.load_own_optimizer(checkpoint, optimizer, fresh)
        else:
            name = optimization.name
            repairs = tensors.load_optimizer(checkpoint, self.model, optimizer, name, fresh)
        optimization.scale.load_state_dict(checkpoint.state["loss_scale"])
        if (average := optimization.average) and checkpoint.has(EMA):
            known = checkpoint.shapes(EMA).keys() - set(fresh)
            checkpoint.read_into(EMA, {k: x for k, x in average.tensors.items() if k in known})
            average.updates = checkpoint.state["ema_updates"]
        elif average or checkpoint.has(EMA):
            repairs.append(f"the moving average {'starts here' if average else 'is dropped'}")
        return repairs + own_state.load_extras(checkpoint, self.extra.objects, device)
