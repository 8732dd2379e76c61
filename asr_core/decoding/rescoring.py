"""Scoring a search's candidates with the attention decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from asr_core.decoding.candidates import Candidate
from asr_core.layers import Encoding, padding_mask
from asr_core.tokenizer import SOS_EOS


def add_attention_scores(
    decoder: nn.Module, log_probs: Tensor, hidden: Tensor, candidates: list[Candidate]
) -> list[Candidate]:
    """`log_probs` and `hidden` are one utterance's, each (frames, ...)."""
    if len(candidates) < 2:  # nothing to choose, and perhaps no frame to attend to
        return candidates
    count = len(candidates)
    rows = [torch.tensor(each.tokens, dtype=torch.int64) for each in candidates]
    tokens = pad_sequence(rows, batch_first=True, padding_value=SOS_EOS).to(hidden.device)
    lengths = torch.full((count,), len(hidden))
    encoding = Encoding(log_probs.expand(count, -1, -1), lengths, hidden.expand(count, -1, -1))
    logits = decoder(tokens, encoding).float()
    targets = F.pad(tokens, (0, 1), value=SOS_EOS)
    losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    past_the_end = padding_mask(torch.tensor([len(row) + 1 for row in rows]), losses)
    scores = (-losses.masked_fill(past_the_end, 0.0).sum(dim=1)).tolist()
    return [each._replace(attention=score) for each, score in zip(candidates, scores, strict=True)]
