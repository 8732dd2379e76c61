"""CTC from packed logits, without a tensor of log-probabilities. The blank is class 0."""

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.kernels.spans import Spans, takes_kernels


def ctc(logits: Tensor, spans: Spans, tokens: Tensor, counts: Tensor, max_tokens: int) -> Tensor:
    """Return each utterance's CTC loss, as (batch,).

    Args:
        logits: (rows, classes).
        spans: The utterances within those rows.
        tokens: (batch, length).
        counts: (batch,), the lengths of the transcripts, on the CPU.
        max_tokens: The kernels are compiled once for all transcripts up to this length.
    """
    if takes_kernels(logits):
        from asr_core.kernels.gpu.ctc import Ctc

        return Ctc.apply(logits, spans, tokens, counts, max_tokens)
    return plain_ctc(logits, spans, tokens, counts)


def plain_ctc(logits: Tensor, spans: Spans, tokens: Tensor, counts: Tensor) -> Tensor:
    """Compute `ctc` with torch's loss, by padding the utterances again."""
    log_probs = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    padded = spans.padded(log_probs).transpose(0, 1)
    return F.ctc_loss(padded, tokens, spans.lengths[: len(counts)].cpu(), counts, reduction="none")
