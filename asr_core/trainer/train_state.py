"""The objects that updates change, and their way into and out of a checkpoint."""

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
    """The model, its optimizer with all that belongs to it, and the recipe's own state."""

    model: SpeechModel
    optimization: Optimization
    extra: ExtraState

    def optimizer_state(self) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
        """Return the description and the tensors of this rank's optimizer state.

        Only a custom optimizer has a description.
        """
        optimizer = self.optimization.optimizer
        if not isinstance(optimizer, CustomOptimizer):
            return None, tensors.optimizer_tensors(self.model, optimizer)
        description, moments = custom_state.split_optimizer(optimizer)
        return description, state_dicts.clone_overlapping(moments)

    def contents(
        self, state: dict[str, Any], attachments: dict[str, bytes], shards: Sequence[Any] = ()
    ) -> Contents:
        """Return the contents of a checkpoint with `state` and `attachments`. Nothing is copied.

        For a sharded optimizer, `shards` has each rank's description, and the result lacks the
        optimizer's tensors.
        """
        optimization = self.optimization
        optional = {}
        state = state | {
            "schedule": optimization.schedule.state_dict(),
            "loss_scale": optimization.scale.state_dict(),
        }
        moments: dict[str, Tensor] = {}
        if shards:
            description = custom_state.merge_descriptions(shards)
        else:
            description, moments = self.optimizer_state()
        if description:
            state["optimizer"] = description
        average = optimization.average
        if average:
            state["ema_updates"] = average.updates
            optional[EMA] = average.tensors
        if self.extra.objects:
            state["extra"], extra_tensors = custom_state.split_extras(self.extra.objects)
            optional[EXTRA] = state_dicts.clone_overlapping(extra_tensors)
        return Contents(tensors.model_tensors(self.model), moments, state, attachments, optional)

    def checksum(self) -> int:
        """Return a checksum of what must be equal on all ranks.

        Buffers are left out, since those of BatchNorm differ.
        """
        _, extra = custom_state.split_extras(self.extra.objects)
        return tensors.checksum([*self.model.parameters(), *extra.values()])

    def load(self, checkpoint: Checkpoint, fresh: Collection[str]) -> list[str]:
        """Load from `checkpoint` all that checkpoint.reset_optimizer would drop.

        The parameters in `fresh` keep their initial state. Returns a description of each repair.
        """
        optimization = self.optimization
        device = self.optimization.gradients.flat.device
        named = self.model.named_parameters()
        elsewhere = {name for name, param in named if param in optimization.shard.remote}
        skipped = tensors.SkippedParams(fresh, elsewhere, set(optimization.frozen.values()))
        optimizer = optimization.optimizer
        if isinstance(optimizer, CustomOptimizer):
            repairs = custom_state.load_custom_optimizer(checkpoint, optimizer, skipped)
        else:
            name = optimization.name
            repairs = tensors.load_optimizer(checkpoint, self.model, optimizer, name, skipped)
        if "loss_scale" in checkpoint.state:  # An imported checkpoint has none for this loss.
            optimization.scale.load_state_dict(checkpoint.state["loss_scale"])
        average = optimization.average
        if average and checkpoint.has(EMA):
            known = checkpoint.shapes(EMA).keys() - set(fresh)
            checkpoint.read_into(EMA, {k: x for k, x in average.averages.items() if k in known})
            average.updates = checkpoint.state["ema_updates"]
        elif average or checkpoint.has(EMA):
            repairs.append(f"the moving average {'starts here' if average else 'is dropped'}")
        return repairs + custom_state.load_extras(checkpoint, self.extra.objects, device)
