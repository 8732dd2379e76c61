"""CTC from packed logits, without a tensor of log-probabilities. The blank is class 0."""

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.kernels.spans import Spans, takes_kernels


def ctc(logits: Tensor, spans: Spans, tokens: Tensor, counts: Tensor, most_tokens: int) -> Tensor:
    """Each utterance's loss, from `logits` (rows, classes) and `tokens` (batch, length).

    `counts` (batch,) is on the CPU. The kernels are compiled once for all up to `most_tokens`.
    """
    if takes_kernels(logits):
        from asr_core.kernels.gpu.ctc import Ctc

        return Ctc.apply(logits, spans, tokens, counts, most_tokens)
    return plain_ctc(logits, spans, tokens, counts)


def plain_ctc(logits: Tensor, spans: Spans, tokens: Tensor, counts: Tensor) -> Tensor:
    log_probs = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    padded = spans.padded(log_probs).transpose(0, 1)
    return F.ctc_loss(padded, tokens, spans.lengths[: len(counts)].cpu(), counts, reduction="none")
