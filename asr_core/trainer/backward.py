"""The local half of an update: forward and backward over one rank's micro-batches."""

from asr_core.batching.share import RankBatch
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
    """The forward and backward pass of a micro-batch, which adds to the gradient buffer."""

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
        self.model = model
        self.optimization = optimization
        self.clock = clock
        self._objective = objective
        self._memory = memory
        self._precision = precision
        self._seed = seed
        self._rank = current_rank()

    def forward(self, examples: Examples, step: int, micro_batch: int) -> Loss:
        """Return the summed loss of `examples` in training mode.

        Dropout is seeded by `step`, the rank and `micro_batch`, which counts this rank's
        micro-batches within the step.
        """
        device = self._memory.device
        batch = examples.batch(device, step)
        seed_all(derive_seed(self._seed, step, self._rank, micro_batch), device)
        if not self.model.training:
            self.model.train()
        self.model.set_step(step)
        self.model.fp16_loss_scale = self.optimization.scale.factor
        with self.clock.running(), autocast(self._precision, device):
            loss = self._objective(self.model, batch)
        self._memory.sample()  # The activations are at their peak here.
        return loss

    def backward(self, loss: Loss) -> None:
        """Add the gradient of `loss`, times the loss scale, to the gradient buffer."""
        with self.clock.running():
            (loss.total * self.optimization.scale.factor).backward()

    def prepare_for_optimizer(self, step: int) -> None:
        """Seed all ranks alike for the end of `step`, and let the model adjust its gradients."""
        seed_all(derive_seed(self._seed, step, "optimizer"), self._memory.device)
        if self.model.current_step != step:  # This rank has had no utterance.
            self.model.set_step(step)
        self.model.adjust_gradients()

    def probe(self, examples: Examples, step: int) -> None:
        """Run both passes on `examples` as at `step`, to find out whether they fit in memory."""
        self.backward(self.forward(examples, step, 0))


class Accumulation:
    """Gradient accumulation over a rank's share of one update, as work for a batcher."""

    def __init__(self, passes: Backward, share: RankBatch, step: int) -> None:
        self._passes = passes
        self._share = share
        self.step = step
        self._optimization = passes.optimization
        self.phase = "loading"
        self.is_full_size = step > passes.model.freeze_updates
        self.roll_back()

    def roll_back(self) -> bool:
        """Discard the gradients and sums so far. The result True has the whole share redone."""
        # A failed backward pass has left part of its gradient, which cannot be taken out again.
        self._optimization.gradients.zero()
        self.tally = Tally()
        self.micro_batches = 0
        self.padded_seconds = 0.0
        return True

    def run(self, items: list[Item], examples: Examples) -> None:
        """Accumulate one micro-batch: the plan's `items`, which were read as `examples`."""
        items, examples = self.alignable(items, examples)
        if items:
            self.add(examples, len(items) * max(item.seconds for item in items))

    def alignable(self, items: list[Item], examples: Examples) -> tuple[list[Item], Examples]:
        """Return the `items` and `examples` whose transcripts fit, and set the others aside."""
        if problems := examples.find_unalignable(self._passes.model):
            for index, problem in problems.items():
                self._share.drop(items[index], "too_long", problem)
            usable = [index for index in range(len(items)) if index not in problems]
            items = [items[index] for index in usable]
            examples = examples.select(usable)
        return items, examples

    def add(self, examples: Examples, padded_seconds: float) -> None:
        """Run both passes on `examples`, which hold `padded_seconds` of audio with padding."""
        self.phase = "forward"
        loss = self._passes.forward(examples, self.step, self.micro_batches)
        self.phase = "backward"
        self._passes.backward(loss)
        self.tally.add(loss)
        self.micro_batches += 1
        self.padded_seconds += padded_seconds


class NonFiniteSearch(Accumulation):
    """A pass over single utterances that sets aside each with a non-finite loss or gradient."""

    def roll_back(self) -> bool:
        super().roll_back()
        return False

    def run(self, items: list[Item], examples: Examples) -> None:
        (item,) = items
        gradients = self._optimization.gradients
        gradients.zero()
        self.tally = Tally()
        super().run(items, examples)
        if not self.tally.read().is_finite:
            self._share.drop(item, "non_finite", "its loss is not finite")
        # While the scale can fall, an infinite gradient may be a mere overflow.
        elif not self._optimization.scale.can_lower and not gradients.norm().isfinite():
            self._share.drop(item, "non_finite", "its gradient is not finite")
