"""The attention weights of a layer, and the three modules that share them."""

import math

import torch
from torch import Tensor, nn

from asr_core.layers import portable
from asr_core.models.zipformer.config import StackSize
from asr_core.models.zipformer.frames import Frames, Named
from asr_core.models.zipformer.parts import scaled_linear
from asr_core.models.zipformer.shaping import Balancer, Whiten, penalize

_MAX_SCORE = 25.0
_NEAR_SCORE = 16.0
_SCORE_PENALTY = 1e-4
_PENALTY_CHANCE = 0.1


def position_codes(first: int, stop: int, dim: int, like: Tensor) -> Tensor:
    """Return (offsets, `dim`) codes for the offsets from `first` up to `stop`, for `like`."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    offsets = torch.arange(first, stop, device=like.device).to(dtype)
    compressed = dim**0.5 * offsets.sign() * (1 + offsets.abs() / dim**0.5).log()
    multiples = torch.arange(1, dim // 2 + 1, device=like.device)
    angles = (2 * math.pi / dim * compressed).atan()[:, None] * multiples
    codes = torch.stack([angles.cos(), angles.sin()], 2).flatten(1)
    return nn.functional.pad(codes[:, :-1], (0, 1), value=1.0)


class AttentionWeights(Named):
    """Softmax over q·k + p·code(offset), without the usual division by the root of their width."""

    def __init__(self, size: StackSize) -> None:
        super().__init__()
        self._heads = size.heads
        self._widths = [size.heads * x for x in (size.query_dim, size.query_dim, size.position_dim)]
        self.expand = scaled_linear(size.dim, sum(self._widths), size.query_dim**-0.25)
        self.positions = scaled_linear(size.code_dim, self._widths[2], 0.05, bias=False)
        self.key_balancer = Balancer((0.4, 0.6), (0.0, 100.0), 0.025)
        self.key_whiten = Whiten((3.0, 6.0), 0.025, size.heads)

    @torch.no_grad()
    def prefer_near_frames(self) -> None:
        """Start with scores that fall with the distance, each head's half as fast as the last's."""
        gains = (_NEAR_SCORE / 2 ** torch.arange(self._heads)).sqrt()
        self.expand.bias[-self._widths[2] :].view(self._heads, -1)[:, 0] = gains
        # The code's first channel is 1 at an offset of 0, and 0 far away.
        self.positions.weight.unflatten(0, (self._heads, -1))[:, 0, 0] = gains

    def forward(self, x: Tensor, codes: Tensor, frames: Frames) -> Tensor:
        """Return (batch, heads, queries, keys) for `x` and the `codes` of all their offsets."""
        queries, keys, position_queries = self.expand(x).split(self._widths, 2)
        keys = frames.with_past("keys", self.key_whiten(self.key_balancer(keys, frames), frames))
        scores = _by_head(queries, self._heads) @ _by_head(keys, self._heads).transpose(2, 3)
        draws = frames.draws
        if not (draws and draws.skips(f"{self.name}.positions", {0: 0.5, 4000: 0.0})):
            by_offset = self.positions(codes).T.unflatten(0, (self._heads, -1))
            scores += _by_key(_by_head(position_queries, self._heads) @ by_offset, keys.size(1))
        if draws and draws.happens(self.name, _PENALTY_CHANCE):
            valid = (frames.valid * frames.valid.mT)[:, None]
            scores = penalize(scores, valid, _MAX_SCORE, _SCORE_PENALTY * draws.loss_scale)
        scores += frames.score_bias
        return scores.softmax(3, dtype=scores.dtype)  # Autocast would double the memory.


class SelfAttention(nn.Module):
    """Values of each head, averaged by that head's weights."""

    def __init__(self, size: StackSize) -> None:
        super().__init__()
        self.expand = nn.Linear(size.dim, size.heads * size.value_dim)
        self.project = scaled_linear(size.heads * size.value_dim, size.dim, 0.05)
        self.whiten = Whiten((7.5, 22.5))

    def forward(self, x: Tensor, weights: Tensor, frames: Frames) -> Tensor:
        values = _by_head(frames.with_past("values", self.expand(x)), weights.size(1))
        return self.whiten(self.project((weights @ values).transpose(1, 2).flatten(2)), frames)


class NonlinearAttention(Named):
    """Gated values, averaged by the first head's weights, and gated again."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        hidden_dim = 3 * dim // 4
        self.expand = nn.Linear(dim, 3 * hidden_dim)
        self.project = scaled_linear(hidden_dim, dim, 0.05)
        positive = {0: 0.25, 20_000: 0.05}, {0: 0.75, 20_000: 0.95}
        self.gate_balancer = Balancer(positive, (0.5, 5.0))
        self.value_whiten = Whiten((5.0, 10.0))
        self.whiten = Whiten((5.0, 15.0))
        self.balancer = Balancer((0.3, 0.7), ({0: 0.004, 4000: 0.02}, 100.0), 0.05)

    def forward(self, x: Tensor, weights: Tensor, frames: Frames) -> Tensor:
        gate, values, last_gate = self.expand(x).chunk(3, 2)
        values = self.gate_balancer(gate, frames).tanh() * self.value_whiten(values, frames)
        if frames.draws and frames.draws.skips(self.name, {0: 0.25, 4000: 0.025}):
            averaging = frames.score_bias[:, 0].softmax(2).to(values.dtype)  # all keys alike
        else:
            averaging = weights[:, 0]
        x = self.project(averaging @ frames.with_past("gated values", values) * last_gate)
        return self.balancer(self.whiten(x, frames), frames)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """Turn (batch, time, heads * dim) into (batch, heads, time, dim)."""
    return x.reshape(x.size(0), x.size(1), heads, x.size(2) // heads).transpose(1, 2)


def _by_key(scores: Tensor, keys: int) -> Tensor:
    """Turn (batch, heads, queries, offsets) into the scores of the `keys` at those offsets."""
    batch, heads, queries, offsets = scores.shape
    if portable.is_enabled():
        rows = torch.arange(queries)[:, None]
        places = rows * (offsets - 1) + torch.arange(keys) + queries - 1
        return scores.flatten(2)[:, :, places]
    strides = (*scores.stride()[:2], scores.stride(2) - 1, 1)
    start = scores.storage_offset() + queries - 1
    return scores.as_strided((batch, heads, queries, keys), strides, start)
