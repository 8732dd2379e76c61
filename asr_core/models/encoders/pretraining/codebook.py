"""How evenly a quantiser uses its codes: the diversity loss, perplexities, and a collapse.

The diversity is a function of the mean softmax over a batch, and not a sum over its frames. Taken
for each micro-batch, as in fairseq, it would change with every split. So its slope is taken at the
mean of the update before, which makes it a sum.
"""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from asr_core.losses.loss import Metric
from asr_core.models.encoders.pretraining.model import PretrainingModel

log = logging.getLogger(__name__)
_EPSILON = 1e-7  # as in fairseq; it keeps the slope at an unused code finite
# Beyond these bounds, a codebook has collapsed.
_MAX_EQUAL_NEGATIVES = 0.5
_MIN_CODES = 2
_MIN_CODE_SHARE = 0.02
_UPDATES_BEFORE_A_WARNING = 3
_UPDATES_BETWEEN_WARNINGS = 500


class CodeUsage:
    """The quantiser's mean softmax in the last update, for `build_state`.

    Before the first update, all codes of the `model` count as equally used.
    """

    def __init__(self, model: PretrainingModel) -> None:
        codebooks, codes = model.codebook_shape
        self.mean = model.quantizer.codevectors.detach().new_full((codebooks, codes), 1 / codes)
        self._collapsed_updates = 0

    def update(self, metrics: Mapping[str, Any] | None) -> None:
        """Take in the `metrics` that `Trainer.step` has returned, and warn of a collapse."""
        if metrics is None:
            return
        self.mean.copy_(metrics["code_usage"])
        codebooks, codes = self.mean.shape
        used = metrics["code_perplexity"]
        equal = metrics["equal_negatives"]
        is_low = (
            used < codebooks * max(_MIN_CODES, _MIN_CODE_SHARE * codes)
            or equal > _MAX_EQUAL_NEGATIVES
        )
        self._collapsed_updates = self._collapsed_updates + 1 if is_low else 0
        if self._collapsed_updates % _UPDATES_BETWEEN_WARNINGS == _UPDATES_BEFORE_A_WARNING:
            log.warning(
                f"step {metrics['step']}: the codebook has collapsed. Its perplexity is {used:.1f} "
                f"of {codebooks * codes}, and {equal:.0%} of the negatives equal their target, "
                "which flatters loss and accuracy. Unless it recovers, go back to an earlier "
                "checkpoint with a lower optim.lr, a longer schedule.warmup_steps or a higher "
                "loss.diversity_weight."
            )

    def state_dict(self) -> dict[str, Tensor]:
        """Return the mean, for a checkpoint."""
        return {"mean": self.mean}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the mean from `state`."""
        self.mean.copy_(state["mean"])


def perplexity(mean: Tensor) -> Tensor:
    """Return the perplexity of a (codebooks, codes) `mean`, added up over the codebooks."""
    return (-(mean * (mean + _EPSILON).log()).sum(-1)).exp().sum()


def diversity(usage: Tensor, frames: int, mean_usage: Tensor) -> Tensor:
    """Return the diversity loss: the share of unused codes, times the number of frames.

    Args:
        usage: The sum of the frames' softmaxes, as (codebooks, codes). The gradient goes to it.
        frames: The number of those frames.
        mean_usage: The mean softmax at which the loss and its slope are taken.
    """
    mean_usage = mean_usage.detach()
    logs = (mean_usage + _EPSILON).log()
    perplexities = (-(mean_usage * logs).sum(-1, keepdim=True)).exp()
    slope = perplexities * (logs + mean_usage / (mean_usage + _EPSILON)) / mean_usage.numel()
    return (
        frames * (1 - perplexities.sum() / mean_usage.numel())
        + (slope * (usage - usage.detach())).sum()
    )


def metrics(usage: Tensor, chosen: Tensor, frames: int) -> dict[str, Metric]:
    """Return the metrics of the codebooks.

    Args:
        usage: The sum of the frames' softmaxes, as (codebooks, codes).
        chosen: How often each code was the likeliest, in the same shape.
        frames: The number of those frames.
    """
    return {
        "code_perplexity": Metric(chosen, frames, higher_is_better=True, summary=perplexity),
        "prob_perplexity": Metric(usage, frames, higher_is_better=True, summary=perplexity),
        "codes_used": Metric(chosen, frames, higher_is_better=True, summary=_count_used),
        "code_usage": Metric(usage, frames),
    }


def _count_used(mean: Tensor) -> Tensor:
    return torch.count_nonzero(mean)
