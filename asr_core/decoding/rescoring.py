"""Rescoring of a search's n-best lists with the attention decoder, or with CTC."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from asr_core.decoding.candidates import Candidate
from asr_core.layers import Encoding, padding_mask
from asr_core.tokenizer import BLANK, SOS_EOS

_IMPOSSIBLE = -1e4  # finite, so that a weight of 0 cancels it


def add_attention_scores(
    decoder: nn.Module, encoding: Encoding, found: Iterable[list[Candidate]]
) -> list[list[Candidate]]:
    """Return the candidates with their log-likelihoods under the attention decoder.

    Args:
        decoder: The model's attention decoder.
        encoding: The encoder's output for the batch.
        found: The candidates of each utterance. The scores are read once, at the end, so if this is
            a lazy search, a GPU scores one utterance while the host searches the next.
    """
    results = []
    pending = []
    for row, (frames, candidates) in enumerate(zip(encoding.lengths.tolist(), found, strict=True)):
        results.append(candidates)
        if len(candidates) > 1:  # Otherwise there is no choice, and perhaps no frame to attend to.
            log_probs = encoding.log_probs[row, :frames]
            hidden = encoding.hidden[row, :frames]
            pending.append(_score_with_decoder(decoder, log_probs, hidden, candidates))
    scores = iter(torch.cat(pending).tolist() if pending else [])
    for row, candidates in enumerate(results):
        if len(candidates) > 1:
            results[row] = [each._replace(attention=next(scores)) for each in candidates]
    return results


def add_ctc_scores(encoding: Encoding, found: Iterable[list[Candidate]]) -> list[list[Candidate]]:
    """Return the candidates `found` for each utterance of `encoding`, with their CTC scores.

    Each score is the sum over all alignments. A lone candidate is not scored.
    """
    results = []
    for log_probs, frames, candidates in zip(
        encoding.log_probs, encoding.lengths.tolist(), found, strict=True
    ):
        if len(candidates) > 1:
            rows = [torch.tensor(each.tokens, dtype=torch.int64) for each in candidates]
            tokens = pad_sequence(rows, batch_first=True).to(log_probs.device)
            repeated = log_probs[:frames, None].expand(-1, len(rows), -1)
            lengths = torch.full((len(rows),), frames)
            token_lengths = torch.tensor([len(row) for row in rows])
            losses = F.ctc_loss(repeated, tokens, lengths, token_lengths, BLANK, "none")
            pairs = zip(candidates, losses.neg().clamp(min=_IMPOSSIBLE).tolist(), strict=True)
            candidates = [each._replace(ctc=score) for each, score in pairs]
        results.append(candidates)
    return results


def _score_with_decoder(
    decoder: nn.Module, log_probs: Tensor, hidden: Tensor, candidates: list[Candidate]
) -> Tensor:
    """Return each candidate's log-likelihood, given one utterance's outputs as (frames, ...)."""
    count = len(candidates)
    rows = [torch.tensor(each.tokens, dtype=torch.int64) for each in candidates]
    tokens = pad_sequence(rows, batch_first=True, padding_value=SOS_EOS)
    tokens = tokens.to(hidden.device, non_blocking=True)
    lengths = torch.full((count,), len(hidden))
    encoding = Encoding(log_probs.expand(count, -1, -1), lengths, hidden.expand(count, -1, -1))
    logits = decoder(tokens, encoding).float()
    targets = F.pad(tokens, (0, 1), value=SOS_EOS)
    losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    padding = padding_mask(torch.tensor([len(row) + 1 for row in rows]), losses)
    return -losses.masked_fill(padding, 0.0).sum(dim=1)
