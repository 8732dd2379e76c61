"""Consistency regularisation for CTC (Yao et al., 2024)."""

from torch import Tensor

from asr_core.errors import Refused
from asr_core.layers import Encoding, padding_mask


def consistency_loss(first: Encoding | None, second: Encoding | None) -> Tensor:
    """The mean of both KL divergences between two views, summed over the frames.

    Each view is drawn towards the other, which for that is held fixed.
    """
    if first is None or second is None:
        raise Refused("loss.consistency_weight needs each Loss to have its `encoding`.")
    ours, theirs = first.log_probs, second.log_probs
    by_frame = _divergence(theirs.detach(), ours) + _divergence(ours.detach(), theirs)
    return by_frame.masked_fill(padding_mask(first.lengths, by_frame), 0).sum() / 2


def _divergence(target: Tensor, log_probs: Tensor) -> Tensor:
    return (target.exp() * (target - log_probs)).sum(2)
