"""The local half of an update: forward and backward over one rank's micro-batches."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from asr_core.batching.share import Share
from asr_core.data.batch import Examples
from asr_core.data.plan import Item
from asr_core.layers import SpeechModel
from asr_core.losses import Loss
from asr_core.optim.precision import autocast
from asr_core.run.rank import Rank
from asr_core.seeds import derive_seed
from asr_core.trainer.learner import Learner


@dataclass
class Tally:
    """Sums over micro-batches. The losses stay on the device until the share is done."""

    losses: dict[str, Tensor] = field(default_factory=dict)
    frames: int = 0
    micro_batches: int = 0
    padded_seconds: float = 0.0

    def add(self, loss: Loss) -> None:
        named = {"loss": loss.total} | {f"{name}_loss": x for name, x in loss.parts.items()}
        self.losses |= {k: x.detach().double() + self.losses.get(k, 0.0) for k, x in named.items()}
        self.frames += loss.frames
        self.micro_batches += 1


class Backward:
    """Accumulates the gradient of a share's summed loss."""

    def __init__(self, rank: Rank, learner: Learner, step: int, share: Share | None) -> None:
        self._rank, self._learner, self._step, self._share = rank, learner, step, share
        self.phase = "loading"
        self.is_full_size = step > learner.model.freeze_updates
        self.roll_back()

    def roll_back(self) -> bool:
        # A failed backward pass has left part of its gradient, which cannot be taken out again.
        self._learner.gradients.zero()
        self.tally = Tally()
        return True

    def run(self, items: list[Item], examples: Examples) -> None:
        if self._share and (problems := unalignable(self._learner.model, examples)):
            for place, problem in problems.items():
                self._share.drop(items[place], "too_long", problem)
            kept = [place for place in range(len(items)) if place not in problems]
            items, examples = [items[place] for place in kept], examples.select(kept)
        if items:
            self.compute(examples)
            self.tally.padded_seconds += len(items) * max(item.seconds for item in items)

    def compute(self, examples: Examples) -> None:
        rank, learner = self._rank, self._learner
        batch = examples.batch(rank.device, self._step)
        seed = derive_seed(rank.cfg.seed, self._step, rank.group.rank, self.tally.micro_batches)
        torch.default_generator.manual_seed(seed)
        if rank.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        if not learner.model.training:
            learner.model.train()
        learner.model.current_step = self._step
        self.phase = "forward"
        with learner.clock.running(), autocast(rank.cfg.precision, rank.device):
            loss = learner.objective(learner.model, batch)
        rank.memory.sample()  # the activations are at their most
        self.phase = "backward"
        with learner.clock.running():
            (loss.total * learner.scale.factor).backward()
        self.tally.add(loss)


class Trace(Backward):
    """Runs single utterances, and sets aside each whose loss or gradient is not finite."""

    def roll_back(self) -> bool:
        super().roll_back()
        return False

    def run(self, items: list[Item], examples: Examples) -> None:
        (item,) = items
        self._learner.gradients.zero()
        self.tally.losses.clear()
        super().run(items, examples)
        if self._share is None or not self.tally.losses:
            return
        if not self.tally.losses["loss"].isfinite():
            self._share.drop(item, "non_finite", "its loss is not finite")
        # While the scale can fall, an infinite gradient may be a mere overflow.
        elif not self._learner.scale.can_lower and not self._learner.gradients.norm().isfinite():
            self._share.drop(item, "non_finite", "its gradient is not finite")


def unalignable(model: SpeechModel, examples: Examples) -> dict[int, str]:
    """The places of those with too few frames for their tokens, and the reason."""
    frames = model.output_lengths(torch.tensor(examples.features.lengths)).cpu().numpy()
    needed = examples.frames_needed
    reason = "its transcript is too long: it needs {} frames, and the audio gives {:.0f}"
    return {n: reason.format(needed[n], frames[n]) for n in (needed > frames).nonzero()[0].tolist()}
