"""Consistency regularisation for CTC (Yao et al., 2024)."""

from torch import Tensor

from asr_core.errors import Refused
from asr_core.layers import Encoding, padding_mask


def consistency_loss(first: Encoding | None, second: Encoding | None) -> Tensor:
    """Return the mean of both KL divergences between two views, summed over the frames.

    Each view is drawn towards the other, which is detached for that direction.

    Args:
        first: The encoding of one view of a batch.
        second: The encoding of another view, with the same lengths.
    """
    if first is None or second is None:
        raise Refused("loss.consistency_weight needs each Loss to have its `encoding`.")
    towards_second = _divergence(second.log_probs.detach(), first.log_probs)
    towards_first = _divergence(first.log_probs.detach(), second.log_probs)
    by_frame = towards_second + towards_first
    return by_frame.masked_fill(padding_mask(first.lengths, by_frame), 0).sum() / 2


def _divergence(target: Tensor, log_probs: Tensor) -> Tensor:
    return (target.exp() * (target - log_probs)).sum(2)
