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
from asr_core.models.wav2vec2.pretraining import PretrainingModel

log = logging.getLogger(__name__)
_SMALLEST = 1e-7  # as in fairseq; it keeps the slope at an unused code finite
_MOST_EQUAL, _LEAST_CODES, _LEAST_SHARE = 0.5, 2, 0.02  # beyond these a codebook has collapsed
_UPDATES_BEFORE_A_WARNING, _UPDATES_BETWEEN_WARNINGS = 3, 500


class CodeUsage:
    """The last update's mean softmax. Before the first, all codes count as equally used."""

    def __init__(self, model: PretrainingModel) -> None:
        codebooks, codes = model.codebook_shape
        self.mean = model.quantizer.codevectors.detach().new_full((codebooks, codes), 1 / codes)
        self._collapsed_updates = 0

    def update(self, metrics: Mapping[str, Any] | None) -> None:
        """Give this what `Trainer.step` returns. It also warns of a collapse."""
        if metrics is None:
            return
        self.mean.copy_(metrics["code_usage"])
        codebooks, codes = self.mean.shape
        used, equal = metrics["code_perplexity"], metrics["equal_negatives"]
        is_low = used < codebooks * max(_LEAST_CODES, _LEAST_SHARE * codes) or equal > _MOST_EQUAL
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
        return {"mean": self.mean}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.mean.copy_(state["mean"])


def perplexity(mean: Tensor) -> Tensor:
    """Of (codebooks, codes), added up over the codebooks."""
    return (-(mean * (mean + _SMALLEST).log()).sum(-1)).exp().sum()


def diversity(use: Tensor, frames: int, usual: Tensor) -> Tensor:
    """`frames` times the share of codes that `usual` wastes, with the gradient that it has there.

    `use` is the sum of those frames' softmaxes. Both are (codebooks, codes).
    """
    usual = usual.detach()
    logs = (usual + _SMALLEST).log()
    each = (-(usual * logs).sum(-1, keepdim=True)).exp()
    slope = each * (logs + usual / (usual + _SMALLEST)) / usual.numel()
    return frames * (1 - each.sum() / usual.numel()) + (slope * (use - use.detach())).sum()


def metrics(use: Tensor, chosen: Tensor, frames: int) -> dict[str, Metric]:
    """`chosen` counts how often each code was the likeliest."""
    return {
        "code_perplexity": Metric(chosen, frames, higher_is_better=True, summary=perplexity),
        "prob_perplexity": Metric(use, frames, higher_is_better=True, summary=perplexity),
        "codes_used": Metric(chosen, frames, higher_is_better=True, summary=_count_used),
        "code_usage": Metric(use, frames),
    }


def _count_used(mean: Tensor) -> Tensor:
    return torch.count_nonzero(mean)
