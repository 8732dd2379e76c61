"""Self-attention with Transformer-XL's relative positions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.kernels.attention import Pattern, Relative, attention
from asr_core.layers import packing, portable, streaming
from asr_core.layers.blocked_attention import BLOCK, BlockedAttention
from asr_core.layers.streaming import Chunks


class RelativeAttention(nn.Module):
    """Multi-head self-attention with relative positions, as in Transformer-XL.

    Query i scores key j as ((q + u) . k + (q + v) . p[i - j]) / sqrt(head size).

    Args:
        dim: The size of the input and the output.
        heads: The number of heads, which divides `dim`.
        locality: Head h (from 0) loses `locality / 2**h` for each frame of distance. That helps on
            small corpora, where a model would otherwise learn whole utterances by heart.
    """

    def __init__(self, dim: int, heads: int, *, locality: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.locality = locality
        self.query_key_value = nn.Linear(dim, 3 * dim)
        self.position = nn.Linear(dim, dim, bias=False)
        self.content_bias = nn.Parameter(torch.empty(heads, dim // heads))
        self.position_bias = nn.Parameter(torch.empty(heads, dim // heads))
        self.project = nn.Linear(dim, dim)
        for weight in (self.query_key_value.weight, self.content_bias, self.position_bias):
            nn.init.xavier_uniform_(weight)
        for bias in (self.query_key_value.bias, self.project.bias):
            nn.init.zeros_(bias)

    def forward(
        self, x: Tensor, positions: Tensor, padding: Tensor, chunks: Chunks | None = None
    ) -> Tensor:
        """Attend within each utterance, and return (batch, time, dim).

        Args:
            x: (batch, time, dim).
            positions: The result of `relative_positions(x)`.
            padding: (batch, time), true at the padded frames.
            chunks: The limits of a streaming model's attention, or None for the whole utterance.
        """
        if packed := packing.current():
            return self._forward_packed(packed, x, positions)
        query, key, value = self.query_key_value(x).chunk(3, dim=2)
        is_masked = padding[:, None]  # (batch, queries or 1, keys)
        if step := streaming.current():
            key = step.with_past("attention", key, step.chunks.left)
            value = step.with_past("attention", value, step.chunks.left)
            offsets = torch.arange(-step.chunks.left, x.size(1), device=x.device)
            is_masked = offsets < -step.frames_before[:, None, None]
        elif chunks:
            is_masked = is_masked | chunks.attention_mask(x.size(1), x.device)
        query, key, value, codes = map(
            self._split_heads, (query, key, value, self.position(positions))
        )
        content_query = query + self.content_bias[:, None].to(query.dtype)
        position_query = (query + self.position_bias[:, None]) * query.size(-1) ** -0.5
        inputs = content_query, position_query, key, value, codes, self._penalties(codes, x.size(1))
        if not (portable.is_enabled() or step or chunks) and _suits_blocks(x, padding):
            attended = BlockedAttention.apply(*inputs, (~padding).sum(dim=1).tolist())
        else:
            attended = _attend(*inputs, is_masked)
        return self.project(attended.transpose(1, 2).flatten(2))

    def _split_heads(self, x: Tensor) -> Tensor:
        """Split (..., time, dim) into (..., heads, time, head size)."""
        return x.unflatten(-1, (self.heads, -1)).transpose(-2, -3)

    def _forward_packed(self, packed: packing.Packing, x: Tensor, positions: Tensor) -> Tensor:
        query, key, value = self.query_key_value(packed.as_rows(x, "attention")).chunk(3, dim=1)
        if len(positions) != 2 * packed.longest:
            raise packing.Unsupported("attention's positions are not from relative_positions")
        frames = packed.frames
        pattern = Pattern(frames, frames, self.heads, packed.longest, locality=self.locality)
        relative = Relative(self.position(positions), self.content_bias, self.position_bias)
        return self.project(attention(query, key, value, pattern, relative))[None]

    def _penalties(self, codes: Tensor, queries: int) -> Tensor | None:
        """Return the locality's penalty for each distance, as (heads, 1, codes)."""
        if not self.locality:
            return None
        distances = torch.arange(queries - codes.size(1), queries, device=codes.device).abs()
        slopes = self.locality * 0.5 ** torch.arange(self.heads, device=codes.device)
        return (slopes[:, None, None] * distances).to(codes.dtype)


def _suits_blocks(x: Tensor, padding: Tensor) -> bool:
    """True where blocks save work: on long audio on a CPU, and without mixed precision."""
    suits = x.size(1) > BLOCK and x.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    return suits and not (padding[:, :-1] > padding[:, 1:]).any()  # All padding must be at the end.


def _attend(
    content_query: Tensor,
    position_query: Tensor,
    key: Tensor,
    value: Tensor,
    codes: Tensor,
    penalties: Tensor | None,
    is_masked: Tensor,
) -> Tensor:
    """Attend with torch's fused kernel, to which the scores that depend on distance are a bias.

    An exporter can follow neither that kernel nor the sliding view, so it gets their plain forms.
    """
    batch, heads, time, size = content_query.shape
    keys = key.size(2)
    bias = position_query @ codes.mT
    if penalties is not None:
        bias -= penalties
    if portable.is_enabled():
        rows, columns = (torch.arange(count, device=key.device) for count in (time, keys))
        bias = bias.gather(3, (time - 1 - rows[:, None] + columns).expand(batch, heads, -1, -1))
    elif time > 1:
        # Row i needs the columns from time - 1 - i on. Rows read one shorter slide that way.
        bias = bias.flatten(2)[:, :, time - 1 : -1].view(batch, heads, time, -1)[..., :keys]
    # A finite value gives no NaN for an utterance without frames, and this one cannot overflow.
    bias = bias.masked_fill(is_masked[:, None], torch.finfo(bias.dtype).min / 2)
    if portable.is_enabled():
        return ((content_query * size**-0.5) @ key.mT + bias).softmax(-1) @ value
    return F.scaled_dot_product_attention(content_query, key, value, attn_mask=bias)
