"""Self-attention with Transformer-XL's relative positions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class RelativeAttention(nn.Module):
    """Query i scores key j as ((q + u) . k + (q + v) . p[i - j]) / sqrt(head size).

    With `locality`, head h (from 0) also loses `locality / 2**h` per frame of distance. That
    helps on small corpora, where a model would otherwise learn whole utterances by heart.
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

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        """`x` (batch, time, dim), its `relative_positions` and `padding` (batch, time) -> as x."""
        packed = self.query_key_value(x).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)  # each (batch, heads, time, head size)
        bias = self._position_scores(query, positions)
        # Finite, so that an utterance without frames gives no NaN, and far from overflowing.
        bias = bias.masked_fill(padding[:, None, None], torch.finfo(bias.dtype).min / 2)
        query = query + self.content_bias[:, None].to(query.dtype)
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        return self.project(attended.transpose(1, 2).flatten(2))

    def _position_scores(self, query: Tensor, positions: Tensor) -> Tensor:
        """(batch, heads, time, time): the part of the scores that depends on distance."""
        batch, heads, time, size = query.shape
        codes = self.position(positions).unflatten(-1, (heads, size)).permute(1, 2, 0)
        by_distance = ((query + self.position_bias[:, None]) * size**-0.5) @ codes
        if self.locality:
            distances = torch.arange(1 - time, time, device=query.device).abs()
            slopes = self.locality * 0.5 ** torch.arange(heads, device=query.device)
            by_distance -= (slopes[:, None, None] * distances).to(by_distance.dtype)
        if time == 1:
            return by_distance
        # Row i needs the columns from time - 1 - i on. Rows read one shorter slide that way.
        flat = by_distance.flatten(2)[:, :, time - 1 : -1]
        return flat.view(batch, heads, time, 2 * time - 2)[..., :time]
