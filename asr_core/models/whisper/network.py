"""The forward passes through the modules of transformers' Whisper.

Its own passes take only whole windows of 30 s, and copy the encoder's keys for each hypothesis of a
beam. These take any frames of a window, and share the keys.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.layers.recompute import recomputable
from asr_core.models.whisper.features import STRIDE

# The convolutions reach one frame beyond the audio. The next is constant, and the last is an edge.
_PADDING_FRAMES = 4
KeysAndValues = tuple[Tensor, Tensor]  # each (batch, heads, length, channels)
WatchAttention = Callable[[int, Tensor, Tensor], None]  # It takes the layer, queries and keys.


class Frames(NamedTuple):
    """The frames of each window in a batch that are encoded."""

    positions: Tensor  # (batch, frames)
    bias: Tensor | None  # (batch, 1, 1, frames): the logarithm of how many frames each stands for


def encode(
    encoder: Any,
    features: Tensor,
    lengths: Tensor,
    fills: Tensor,
    frames: Frames | None = None,
    watch: WatchAttention | None = None,
) -> Tensor:
    """Return the encoder's output, (batch, frames, channels).

    Args:
        encoder: transformers' `WhisperEncoder`.
        features: (batch, time, bins). What lies beyond one window is not looked at.
        lengths: (batch,), on the same device.
        fills: The value with which each row is padded to a window, as (batch,).
        frames: The frames to encode. By default they are all of the window's.
        watch: Is shown each layer's attention.
    """
    table = encoder.embed_positions.weight
    count = min(len(table), features.size(1) // STRIDE + _PADDING_FRAMES)
    x = F.pad(features, (0, 0, 0, STRIDE * count - features.size(1)))
    is_padding = torch.arange(x.size(1), device=x.device) >= lengths[:, None]
    x = torch.where(is_padding[:, :, None], fills[:, None, None], x).to(table.dtype)
    x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(x.transpose(1, 2))))).transpose(1, 2)
    positions, bias = frames or Frames(torch.arange(len(table), device=x.device)[None], None)
    # Constant padding gives a constant output, except at the window's last frame.
    sources = torch.where(positions == len(table) - 1, count - 1, positions.clamp(max=count - 2))
    x = x.gather(1, sources[:, :, None].expand(len(x), -1, x.size(2))) + table[positions]
    x = F.dropout(x, encoder.dropout, encoder.training)
    for index, layer in enumerate(encoder.layers):
        x = recomputable(_run_encoder_layer, layer, x, bias, watch and partial(watch, index))
    return encoder.layer_norm(x)


def decode(
    decoder: Any,
    tokens: Tensor,
    hidden: Tensor,
    bias: Tensor | None = None,
    watch: WatchAttention | None = None,
) -> Tensor:
    """Return the decoder's output for whole sequences, (batch, length, channels).

    Args:
        decoder: transformers' `WhisperDecoder`.
        tokens: (batch, length), with any padding at the end.
        hidden: The encoder's output.
        bias: That of the `Frames` which were encoded.
        watch: Is shown each layer's cross-attention.
    """

    def run_layer(layer: Any, x: Tensor, hidden: Tensor) -> Tensor:
        memory = _project(layer.encoder_attn, hidden)
        return _run_decoder_layer(layer, x, None, memory, bias, watch)[0]

    x = F.dropout(_embed(decoder, tokens, 0), decoder.dropout, decoder.training)
    for layer in decoder.layers:
        x = recomputable(run_layer, layer, x, hidden)
    return decoder.layer_norm(x)


@dataclass
class IncrementalDecoder:
    """The decoder with its caches, for hypotheses that grow a token at a time.

    There is either one window for each hypothesis, or one for all of them.
    """

    decoder: Any
    memories: list[KeysAndValues]  # of the encoder's output, for each layer
    pasts: list[KeysAndValues] = field(default_factory=list)  # of the tokens so far

    @classmethod
    def start(cls, decoder: Any, hidden: Tensor) -> "IncrementalDecoder":
        """Return transformers' `decoder`, before any token, over the encoder's output `hidden`."""
        projected = (_project(layer.encoder_attn, hidden) for layer in decoder.layers)
        return cls(decoder, [(keys.contiguous(), x.contiguous()) for keys, x in projected])

    def advance(self, tokens: Tensor) -> Tensor:
        """Return the output for `tokens` (batch, length). After the first call, the length is 1."""
        pasts: list[KeysAndValues | None] = [*self.pasts] or [None] * len(self.memories)
        x = _embed(self.decoder, tokens, self.pasts[0][0].size(2) if self.pasts else 0)
        self.pasts = []
        for layer, past, memory in zip(self.decoder.layers, pasts, self.memories, strict=True):
            x, present = _run_decoder_layer(layer, x, past, memory, None, None)
            self.pasts.append(present)
        return self.decoder.layer_norm(x)

    def keep(self, rows: Tensor) -> None:
        """Go on with the hypotheses at `rows`, which may repeat if they share their window."""
        self.pasts = [(keys[rows], values[rows]) for keys, values in self.pasts]
        if len(self.memories[0][0]) > 1:
            self.memories = [(keys[rows], values[rows]) for keys, values in self.memories]


def _embed(decoder: Any, tokens: Tensor, first: int) -> Tensor:
    positions = decoder.embed_positions.weight[first : first + tokens.size(1)]
    return decoder.embed_tokens(tokens) + positions


def _run_encoder_layer(
    layer: Any, x: Tensor, bias: Tensor | None, watch: Callable[[Tensor, Tensor], None] | None
) -> Tensor:
    attention = layer.self_attn
    normed = layer.self_attn_layer_norm(x)
    queries = _split_heads(attention, attention.q_proj(normed))
    memory = _project(attention, normed)
    if watch:
        watch(queries, memory[0])
    x = x + _drop(layer, _attend(attention, queries, memory, bias))
    return _feed_forward(layer, x)


def _run_decoder_layer(
    layer: Any,
    x: Tensor,
    past: KeysAndValues | None,
    memory: KeysAndValues,
    bias: Tensor | None,
    watch: WatchAttention | None,
) -> tuple[Tensor, KeysAndValues]:
    attention = layer.self_attn
    normed = layer.self_attn_layer_norm(x)
    queries = _split_heads(attention, attention.q_proj(normed))
    present = _project(attention, normed)
    if past is not None:
        present = torch.cat([past[0], present[0]], 2), torch.cat([past[1], present[1]], 2)
    x = x + _drop(layer, _attend(attention, queries, present, None, is_causal=past is None))

    attention = layer.encoder_attn
    # Hypotheses that share a window query it together, as the tokens of one sequence do.
    normed = layer.encoder_attn_layer_norm(x).reshape(len(memory[0]), -1, x.size(2))
    queries = _split_heads(attention, attention.q_proj(normed))
    if watch:
        watch(attention.layer_idx, queries, memory[0])
    x = x + _drop(layer, _attend(attention, queries, memory, bias).view(x.shape))
    return _feed_forward(layer, x), present


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    inner = layer.activation_fn(layer.fc1(layer.final_layer_norm(x)))
    return x + _drop(layer, layer.fc2(inner))


def _project(attention: Any, x: Tensor) -> KeysAndValues:
    keys = _split_heads(attention, attention.k_proj(x))
    return keys, _split_heads(attention, attention.v_proj(x))


def _attend(
    attention: Any,
    queries: Tensor,
    memory: KeysAndValues,
    bias: Tensor | None,
    *,
    is_causal: bool = False,
) -> Tensor:
    mask = None if bias is None else bias.to(queries.dtype)
    mixed = F.scaled_dot_product_attention(queries, *memory, mask, is_causal=is_causal)
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))


def _split_heads(attention: Any, x: Tensor) -> Tensor:
    return x.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)


def _drop(layer: Any, x: Tensor) -> Tensor:
    return F.dropout(x, layer.dropout, layer.training)
