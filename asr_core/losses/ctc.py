"""Connectionist temporal classification."""

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.layers import Encoding
from asr_core.layers.deferred import Deferred
from asr_core.tokenizer import BLANK


def ctc_loss(encoding: Encoding, tokens: Tensor, token_lengths: Tensor) -> Tensor:
    """The summed negative log-likelihood of `tokens` (batch, length).

    A transcript too long for its frames gives infinity; `zero_infinity` would hide it.
    """
    log_probs = encoding.log_probs
    from_logits = log_probs.ctc if isinstance(log_probs, Deferred) and log_probs.is_unread else None
    if from_logits and (each := from_logits(encoding.lengths, tokens, token_lengths)) is not None:
        return each.sum()
    log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    return F.ctc_loss(
        log_probs.transpose(0, 1), tokens, encoding.lengths, token_lengths, BLANK, reduction="sum"
    )
