"""The local half of an update: forward and backward over one rank's micro-batches."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from asr_core.data.batch import Example, collate
from asr_core.data.plan import Item
from asr_core.layers import SpeechModel
from asr_core.losses import Loss
from asr_core.seeds import derive_seed
from asr_core.tokenizer import frames_needed
from asr_core.trainer.learner import Learner
from asr_core.trainer.precision import autocast
from asr_core.trainer.rank import Rank
from asr_core.trainer.share import Share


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

    def run(self, examples: dict[Item, Example]) -> None:
        kept = {}
        for item, example in examples.items():
            if self._share and (problem := unalignable(self._learner.model, example)):
                self._share.drop(item, "too_long", problem)
            else:
                kept[item] = example
        if kept:
            self.compute(list(kept.values()))
            self.tally.padded_seconds += len(kept) * max(item.seconds for item in kept)

    def compute(self, examples: list[Example]) -> None:
        rank, learner = self._rank, self._learner
        batch = collate(examples, rank.device, self._step)
        seed = derive_seed(rank.cfg.seed, self._step, rank.group.rank, self.tally.micro_batches)
        torch.default_generator.manual_seed(seed)
        if rank.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        if not learner.model.training:
            learner.model.train()
        learner.model.current_step = self._step
        self.phase = "forward"
        with autocast(rank.cfg.precision, rank.device):
            loss = learner.objective(learner.model, batch)
        rank.memory.sample()
        self.phase = "backward"
        (loss.total * learner.scale.factor).backward()
        rank.memory.sample()
        self.tally.add(loss)


class Trace(Backward):
    """Runs single utterances, and sets aside each whose loss or gradient is not finite."""

    def roll_back(self) -> bool:
        super().roll_back()
        return False

    def run(self, examples: dict[Item, Example]) -> None:
        (item,) = examples
        self._learner.gradients.zero()
        self.tally.losses.clear()
        super().run(examples)
        if self._share is None or not self.tally.losses:
            return
        if not self.tally.losses["loss"].isfinite():
            self._share.drop(item, "non_finite", "its loss is not finite")
        # While the scale can fall, an infinite gradient may be a mere overflow.
        elif not self._learner.scale.can_lower and not self._learner.gradients.norm().isfinite():
            self._share.drop(item, "non_finite", "its gradient is not finite")


def unalignable(model: SpeechModel, example: Example) -> str | None:
    frames = int(model.output_lengths(torch.tensor([len(example.features)])))
    if (needed := frames_needed(example.tokens)) > frames:
        return f"its transcript is too long: it needs {needed} frames, and the audio gives {frames}"
    return None
