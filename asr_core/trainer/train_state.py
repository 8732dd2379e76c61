"""All that updates change, and so all that a checkpoint must hold beside the run's progress."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from asr_core.checkpoint import custom_state, tensors
from asr_core.checkpoint.format import EMA, EXTRA, Checkpoint, Contents
from asr_core.models.base import SpeechModel
from asr_core.optim.custom import CustomOptimizer
from asr_core.optim.optimization import Optimization
from asr_core.storage import state_dicts
from asr_core.trainer.extra_state import ExtraState


@dataclass(frozen=True)
class TrainState:
    model: SpeechModel
    optimization: Optimization
    extra: ExtraState

    def optimizer_state(self) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
        """This rank's: what describes that of a recipe's own optimizer, and the tensors."""
        optimization = self.optimization
        if not isinstance(optimizer := optimization.optimizer, CustomOptimizer):
            return None, tensors.optimizer_tensors(self.model, optimizer)
        described, moments = custom_state.split_optimizer(optimizer)
        return described, state_dicts.apart(moments)

    def contents(
        self, state: dict[str, Any], attachments: dict[str, bytes], shards: Sequence[Any] = ()
    ) -> Contents:
        """Given what describes each of the optimizer's `shards`, it lacks their tensors."""
        optimization, more = self.optimization, {}
        state = state | {
            "schedule": optimization.schedule.state_dict(),
            "loss_scale": optimization.scale.state_dict(),
        }
        described, moments = (custom_state.joined(shards), {}) if shards else self.optimizer_state()
        if described:
            state["optimizer"] = described
        if average := optimization.average:
            state["ema_updates"], more[EMA] = average.updates, average.tensors
        if self.extra.objects:
            state["extra"], extra_tensors = custom_state.split_extras(self.extra.objects)
            more[EXTRA] = state_dicts.apart(extra_tensors)
        return Contents(tensors.model_tensors(self.model), moments, state, attachments, more)

    def checksum(self) -> int:
        """Of what must be alike on all ranks. Buffers need not be: BatchNorm's are not."""
        extra = custom_state.split_extras(self.extra.objects)[1]
        return tensors.checksum([*self.model.parameters(), *extra.values()])

    def load(self, checkpoint: Checkpoint, fresh: Collection[str]) -> list[str]:
        """All that reset_optimizer would drop, but for `fresh` parameters; return the repairs."""
        optimization, device = self.optimization, self.optimization.gradients.flat.device
        named = self.model.named_parameters()
        elsewhere = {name for name, param in named if param in optimization.shard.elsewhere}
        apart = tensors.SkippedParams(fresh, elsewhere, set(optimization.frozen.values()))
        if isinstance(optimizer := optimization.optimizer, CustomOptimizer):
            repairs = custom_state.load_own_optimizer(checkpoint, optimizer, apart)
        else:
            name = optimization.name
            repairs = tensors.load_optimizer(checkpoint, self.model, optimizer, name, apart)
        if "loss_scale" in checkpoint.state:  # fairseq's is on another loss
            optimization.scale.load_state_dict(checkpoint.state["loss_scale"])
        if (average := optimization.average) and checkpoint.has(EMA):
            known = checkpoint.shapes(EMA).keys() - set(fresh)
            checkpoint.read_into(EMA, {k: x for k, x in average.moving.items() if k in known})
            average.updates = checkpoint.state["ema_updates"]
        elif average or checkpoint.has(EMA):
            repairs.append(f"the moving average {'starts here' if average else 'is dropped'}")
        return repairs + custom_state.load_extras(checkpoint, self.extra.objects, device)
