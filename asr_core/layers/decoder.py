"""The attention decoder: a pre-norm Transformer over tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.layers.dropout import Dropout
from asr_core.layers.positions import padding_mask, sinusoids
from asr_core.layers.recompute import Recomputable
from asr_core.layers.speech_model import Encoding
from asr_core.tokenizer import SOS_EOS


class _Layer(Recomputable, nn.TransformerDecoderLayer):
    """torch's decoder layer, open to activation checkpointing."""


class AttentionDecoder(nn.Module):
    def __init__(
        self, vocab_size: int, dim: int, *, heads: int, hidden_dim: int, layers: int, dropout: float
    ) -> None:
        super().__init__()
        # Small weights, scaled up on lookup: Madam holds each matrix near its first RMS.
        self.embedding = nn.Embedding(vocab_size, dim)
        nn.init.normal_(self.embedding.weight, std=dim**-0.5)
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(
            _Layer(dim, heads, hidden_dim, dropout, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(dim)
        self.output = nn.Linear(dim, vocab_size)

    def forward(self, tokens: Tensor, encoding: Encoding) -> Tensor:
        """`tokens` (batch, length) -> logits (batch, length + 1, vocabulary).

        Position i predicts token i from those before it, and the position after an utterance's
        last token predicts the end. Padding comes last, so the causal mask hides it.
        """
        x = self.embedding(F.pad(tokens, (1, 0), value=SOS_EOS))
        _, length, dim = x.shape
        x = self.dropout(x * dim**0.5 + sinusoids(0, length, 1, x) * dim**-0.5)
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        padding = padding_mask(encoding.lengths, encoding.hidden)
        for layer in self.layers:
            x = layer(
                x, encoding.hidden, future, memory_key_padding_mask=padding, tgt_is_causal=True
            )
        return self.output(self.norm(x))
