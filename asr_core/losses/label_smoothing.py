"""The attention decoder's loss."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.layers import padding_mask
from asr_core.tokenizer import SOS_EOS


def attention_loss(
    logits: Tensor, tokens: Tensor, token_lengths: Tensor, *, smoothing: float
) -> Tensor:
    """Return the KL divergence from the label-smoothed targets, summed over the batch's tokens.

    Args:
        logits: The decoder's output, (batch, length + 1, vocabulary).
        tokens: The padded transcripts, (batch, length). The end symbol follows each as a target.
        token_lengths: The number of tokens in each, (batch,).
        smoothing: The probability mass for the wrong classes. It goes to those alone, whereas
            torch's `label_smoothing` spreads it over all classes.
    """
    targets = F.pad(tokens, (0, 1)).masked_fill(padding_mask(token_lengths, logits), SOS_EOS)
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    right = log_probs.gather(-1, targets[:, :, None])[:, :, 0]
    divergence = -right
    if smoothing:
        each_wrong = smoothing / (logits.size(-1) - 1)
        entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(each_wrong)
        divergence = -(1 - smoothing) * right - each_wrong * (log_probs.sum(-1) - right) - entropy
    return divergence.masked_fill(padding_mask(token_lengths + 1, logits), 0.0).sum()
