"""The local half of an update: forward and backward over one rank's micro-batches."""

from asr_core.batching.share import Share
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item
from asr_core.distributed.group import current_rank
from asr_core.losses.loss import Loss, Objective
from asr_core.losses.tally import Tally
from asr_core.models.base import SpeechModel
from asr_core.optim.optimization import Optimization
from asr_core.optim.precision import autocast
from asr_core.run.clock import DeviceClock
from asr_core.run.memory import Memory
from asr_core.seeds import derive_seed
from asr_core.system.randomness import seed_all


class Backward:
    """Adds the gradient of a micro-batch's summed loss to the gradient buffer."""

    def __init__(
        self,
        model: SpeechModel,
        objective: Objective,
        optimization: Optimization,
        clock: DeviceClock,
        memory: Memory,
        precision: str,
        seed: int,
    ) -> None:
        self.model, self.optimization, self.clock = model, optimization, clock
        self._objective, self._memory = objective, memory
        self._precision, self._seed, self._rank = precision, seed, current_rank()

    def forward(self, examples: Examples, step: int, number: int) -> Loss:
        """`number` counts this rank's micro-batches within the step."""
        device = self._memory.device
        batch = examples.batch(device, step)
        seed_all(derive_seed(self._seed, step, self._rank, number), device)
        if not self.model.training:
            self.model.train()
        self.model.set_step(step)
        with self.clock.running(), autocast(self._precision, device):
            loss = self._objective(self.model, batch)
        self._memory.sample()  # the activations are at their most
        return loss

    def backward(self, loss: Loss) -> None:
        with self.clock.running():
            (loss.total * self.optimization.scale.factor).backward()

    def seed_alike(self, step: int) -> None:
        """After the passes, what an optimizer or the recipe draws must be alike on all ranks."""
        seed_all(derive_seed(self._seed, step, "optimizer"), self._memory.device)

    def probe(self, examples: Examples, step: int) -> None:
        self.backward(self.forward(examples, step, 0))


class Accumulation:
    """One attempt at a share, as work for a batcher."""

    def __init__(self, passes: Backward, share: Share, step: int) -> None:
        self._passes, self._share, self.step = passes, share, step
        self._optimization = passes.optimization
        self.phase = "loading"
        self.is_full_size = step > passes.model.freeze_updates
        self.roll_back()

    def roll_back(self) -> bool:
        # A failed backward pass has left part of its gradient, which cannot be taken out again.
        self._optimization.gradients.zero()
        self.tally, self.micro_batches, self.padded_seconds = Tally(), 0, 0.0
        return True

    def run(self, items: list[Item], examples: Examples) -> None:
        items, examples = self.alignable(items, examples)
        if items:
            self.add(examples, len(items) * max(item.seconds for item in items))

    def alignable(self, items: list[Item], examples: Examples) -> tuple[list[Item], Examples]:
        """The others are set aside."""
        if problems := examples.unalignable(self._passes.model):
            for place, problem in problems.items():
                self._share.drop(items[place], "too_long", problem)
            kept = [place for place in range(len(items)) if place not in problems]
            items, examples = [items[place] for place in kept], examples.select(kept)
        return items, examples

    def add(self, examples: Examples, padded_seconds: float) -> None:
        self.phase = "forward"
        loss = self._passes.forward(examples, self.step, self.micro_batches)
        self.phase = "backward"
        self._passes.backward(loss)
        self.tally.add(loss)
        self.micro_batches += 1
        self.padded_seconds += padded_seconds


class Trace(Accumulation):
    """Runs single utterances, and sets aside each whose loss or gradient is not finite."""

    def roll_back(self) -> bool:
        super().roll_back()
        return False

    def run(self, items: list[Item], examples: Examples) -> None:
        (item,), gradients = items, self._optimization.gradients
        gradients.zero()
        self.tally = Tally()
        super().run(items, examples)
        if not self.tally.read().is_finite:
            self._share.drop(item, "non_finite", "its loss is not finite")
        # While the scale can fall, an infinite gradient may be a mere overflow.
        elif not self._optimization.scale.can_lower and not gradients.norm().isfinite():
            self._share.drop(item, "non_finite", "its gradient is not finite")
