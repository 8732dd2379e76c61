"""The attention decoder: a pre-norm Transformer over tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.kernels.attention import Pattern, attention
from asr_core.layers import packing
from asr_core.layers.dropout import Dropout, packed_dropout
from asr_core.layers.encoding import Encoding
from asr_core.layers.positions import padding_mask, sinusoids
from asr_core.layers.recompute import Recomputable
from asr_core.tokenizer import SOS_EOS


class _Layer(Recomputable, nn.TransformerDecoderLayer):
    """A `TransformerDecoderLayer` that also supports activation checkpointing and packed rows."""

    def forward(self, tgt: Tensor, memory: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        packed = packing.current()
        if not packed:
            return super().forward(tgt, memory, *args, **kwargs)
        drop = partial(packed_dropout, packed=packed)
        x = tgt + drop(self.dropout1, _attend(packed, self.self_attn, self.norm1(tgt)))
        x = x + drop(self.dropout2, _attend(packed, self.multihead_attn, self.norm2(x), memory))
        inner = drop(self.dropout, self.linear1(self.norm3(x)).relu())
        return x + drop(self.dropout3, self.linear2(inner))


def _attend(
    packed: packing.Packing, layer: nn.MultiheadAttention, x: Tensor, memory: Tensor | None = None
) -> Tensor:
    """Attend to the frames of `memory`, or without that to the tokens so far."""
    weight = layer.in_proj_weight
    bias = layer.in_proj_bias
    dim = x.size(-1)
    if memory is None:
        query, key, value = F.linear(x[0], weight, bias).chunk(3, dim=1)
    else:
        query = F.linear(x[0], weight[:dim], bias[:dim])
        key, value = F.linear(memory[0], weight[dim:], bias[dim:]).chunk(2, dim=1)
    keys = packed.tokens if memory is None else packed.frames
    pattern = Pattern(packed.tokens, keys, layer.num_heads, packed.longest, causal=memory is None)
    if layer.training and layer.dropout:
        pattern = pattern._replace(dropout=packed.mask(layer.dropout))
    return layer.out_proj(attention(query, key, value, pattern))[None]


class AttentionDecoder(nn.Module):
    """A pre-norm Transformer decoder, which predicts each token from the encoder's frames.

    Args:
        vocab_size: The number of tokens.
        dim: The model's size, which is also that of the encoder's output.
        heads: The number of attention heads.
        hidden_dim: The inner size of the feed-forward modules.
        layers: The number of layers.
        dropout: The rate of dropout, on attention's weights too.
    """

    def __init__(
        self, vocab_size: int, dim: int, *, heads: int, hidden_dim: int, layers: int, dropout: float
    ) -> None:
        super().__init__()
        # The weights are small, and scaled on lookup, as Madam holds a matrix near its first RMS.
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
        """Return logits (batch, length + 1, vocabulary) for `tokens` (batch, length).

        Position i predicts token i from those before it and from the `encoding`. The position after
        an utterance's last token predicts the end. Padding comes last, so the causal mask hides it.
        """
        if packed := packing.current():
            return self._forward_packed(packed, tokens, encoding.hidden)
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

    def _forward_packed(self, packed: packing.Packing, tokens: Tensor, hidden: Tensor) -> Tensor:
        positions = packed.tokens.place
        dim = hidden.size(-1)
        # In a compiled region the embedding's gradient would be added atomically, so it is in none.
        x = self.embedding(tokens.roll(1, 1).masked_fill(positions == 0, SOS_EOS))
        x = self.dropout(x * dim**0.5 + sinusoids(0, packed.longest, 1, x)[positions] * dim**-0.5)
        hidden = hidden.to(packing.product_dtype(hidden))  # This saves a cast in each layer.
        for layer in self.layers:
            x = layer(x, hidden)
        return self.output(self.norm(x))
