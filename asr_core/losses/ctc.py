"""Connectionist temporal classification."""

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.layers import Encoding
from asr_core.layers.deferred import Deferred
from asr_core.tokenizer import BLANK


def ctc_loss(encoding: Encoding, tokens: Tensor, token_lengths: Tensor) -> Tensor:
    """Return the CTC loss: the negative log-likelihood, summed over the batch.

    A transcript that is too long for its frames gives infinity, which `zero_infinity` would hide.

    Args:
        encoding: The model's output.
        tokens: The padded transcripts, (batch, length).
        token_lengths: The number of tokens in each, (batch,).
    """
    log_probs = encoding.log_probs
    if isinstance(log_probs, Deferred) and log_probs.is_unread and log_probs.ctc:
        # The accelerated path has a kernel that takes the logits, and saves the log-softmax.
        losses = log_probs.ctc(encoding.lengths, tokens, token_lengths)
        if losses is not None:
            return losses.sum()
    log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    return F.ctc_loss(
        log_probs.transpose(0, 1), tokens, encoding.lengths, token_lengths, BLANK, reduction="sum"
    )
