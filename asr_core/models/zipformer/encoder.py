"""The layers, and the stacks of them that run at different frame rates."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.layers import Recomputable, portable
from asr_core.models.zipformer.attention import (
    AttentionWeights,
    NonlinearAttention,
    SelfAttention,
    position_codes,
)
from asr_core.models.zipformer.config import StackSize
from asr_core.models.zipformer.convolution import Convolution
from asr_core.models.zipformer.draws import WARMUP_COUNT, Ramp
from asr_core.models.zipformer.frames import Frames, Named
from asr_core.models.zipformer.parts import SWOOSH_L, BiasNorm, Bypass, Downsample, scaled_linear
from asr_core.models.zipformer.shaping import Balancer, Whiten

_MODULE_SKIPS: Ramp = {0: 0.2, 4000: 0.05, 16_000: 0.0}
_FEED_FORWARD_SKIPS: Ramp = {0: 0.1, 4000: 0.01, 50_000: 0.0}
_POSITION_DROPOUT = 0.15
_WIDE_CHANNEL_DROPOUT = 0.125


class FeedForward(Named):
    """Two linear layers around SwooshL, with a dropout that holds for all of an utterance."""

    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, hidden_dim)
        self.balancer = Balancer((0.3, 1.0), (0.75, 5.0))
        self.project = scaled_linear(hidden_dim, dim, 0.1)
        self.whiten = Whiten((7.5, 15.0))

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        x = self.balancer(self.expand(x), frames)
        factors = frames.channel_dropout(self.name, x)
        return self.whiten(SWOOSH_L.then(self.project, x, factors), frames)


class Layer(Named, Recomputable):
    """Eight residual modules around one set of attention weights, and one norm at the end.

    Attributes:
        skips: How often an utterance passes the whole layer by.
    """

    def __init__(self, size: StackSize, is_causal: bool) -> None:
        super().__init__()
        dim = size.dim
        self.skips: Ramp = 0.0
        self.weights = AttentionWeights(size)
        self.feed_forward1 = FeedForward(dim, 3 * size.hidden_dim // 4)
        self.nonlinear_attention = NonlinearAttention(dim)
        self.attention1 = SelfAttention(size)
        self.convolution1 = Convolution(dim, size.kernel_size, is_causal)
        self.feed_forward2 = FeedForward(dim, size.hidden_dim)
        self.balancer2 = Balancer((0.3, 0.7), ({0: 0.0, 4000: 0.1}, 2.0), 0.05)
        self.middle_bypass = Bypass(dim)
        self.attention2 = SelfAttention(size)
        self.convolution2 = Convolution(dim, size.kernel_size, is_causal)
        self.feed_forward3 = FeedForward(dim, 5 * size.hidden_dim // 4)
        self.balancer3 = Balancer((0.3, 0.7), ({0: 0.0, 4000: 0.2}, 4.0), 0.05)
        self.norm_balancer = Balancer((0.45, 0.55), (0.2, 4.0))
        self.norm = BiasNorm(dim)
        self.bypass = Bypass(dim)
        self.balancer = Balancer((0.45, 0.55), (0.1, 4.0))
        self.whiten = Whiten((4.0, 12.0))

    def forward(self, start: Tensor, codes: Tensor, frames: Frames) -> Tensor:
        """Map `start` (batch, time, dim) to the same shape, given the `codes` of the offsets."""

        def keep(part: str, rate: Ramp) -> Tensor | None:
            return frames.keep(f"{self.name}.{part}", rate)

        weights = self.weights(start, codes, frames)
        attends = keep("attention", _MODULE_SKIPS)
        x = start + self.feed_forward1(start, frames)
        x = _add(x, self.nonlinear_attention(x, weights, frames), attends)
        x = _add(x, self.attention1(x, weights, frames), attends)
        x = _add(x, self.convolution1(x, frames), keep("first convolution", _MODULE_SKIPS))
        branch = self.balancer2(self.feed_forward2(x, frames), frames)
        x = _add(x, branch, keep("second feed-forward", _FEED_FORWARD_SKIPS))
        x = self.middle_bypass(start, x)
        x = _add(x, self.attention2(x, weights, frames), attends)
        x = _add(x, self.convolution2(x, frames), keep("second convolution", _MODULE_SKIPS))
        branch = self.balancer3(self.feed_forward3(x, frames), frames)
        x = _add(x, branch, keep("third feed-forward", _FEED_FORWARD_SKIPS))
        x = self.bypass(start, self.norm(self.norm_balancer(x, frames)), keep("whole", self.skips))
        return self.whiten(self.balancer(x, frames), frames)


def _add(x: Tensor, branch: Tensor, keep: Tensor | None) -> Tensor:
    return x + branch if keep is None else torch.addcmul(x, branch, keep)


class Stack(Named):
    """Layers at one frame rate, which all start with the same weights.

    Args:
        size: Its sizes.
        is_causal: Whether its convolutions suit chunks.
        warm_up: The counts between which its layers, one after another, stop being skipped.
    """

    def __init__(self, size: StackSize, is_causal: bool, warm_up: tuple[float, float]) -> None:
        super().__init__()
        self.size = size
        first = Layer(size, is_causal)
        layers = [first, *(copy.deepcopy(first) for _ in range(size.layers - 1))]
        span = (warm_up[1] - warm_up[0]) / size.layers
        for index, layer in enumerate(layers):
            start = warm_up[0] + index * span
            layer.skips = {start: 0.5, start + span: 0.035 * size.factor**0.5}
        self.layers = nn.ModuleList(layers)
        if size.factor > 1:
            self.downsample = Downsample(size.factor)
            self.bypass = Bypass(size.dim)

    def forward(self, x: Tensor, frames: Frames, channels: Tensor | None) -> Tensor:
        """Map `x` (batch, time, any) to (batch, time, dim), with factors on the `channels`."""
        x = F.pad(x, (0, self.size.dim - x.size(2)))  # This cuts a wider input.
        factor = self.size.factor
        if factor == 1:
            return self._run_layers(x, frames, channels)
        slow = self._run_layers(self.downsample(x, frames), frames.downsampled(factor), channels)
        if portable.is_enabled():  # An exporter cannot prove that the repeats are enough.
            return self.bypass(x, slow[:, frames.numbers // factor])
        repeated = slow[:, :, None].expand(-1, -1, factor, -1).flatten(1, 2)
        return self.bypass(x, repeated[:, : frames.time])

    def _run_layers(self, x: Tensor, frames: Frames, channels: Tensor | None) -> Tensor:
        first = 1 - frames.time - frames.past
        codes = position_codes(first, frames.time, self.size.code_dim, x)
        if frames.draws:
            codes = frames.draws.drop_offsets(self.name, codes, first, _POSITION_DROPOUT)
        if channels is not None:
            x = x * channels
        for layer in self.layers:
            x = layer(x, codes, frames)
            if channels is not None:
                x = x * channels
        return x


class Encoder(Named):
    """The stacks in a row. Each output channel is from the last stack that is wide enough."""

    def __init__(self, sizes: Sequence[StackSize], is_causal: bool) -> None:
        super().__init__()
        self.dim = max(size.dim for size in sizes)
        span = WARMUP_COUNT / (len(sizes) + 1)
        self.stacks = nn.ModuleList(
            Stack(size, is_causal, (number * span, (number + 1) * span))
            for number, size in enumerate(sizes, 1)
        )
        self._sizes = sizes
        self.downsample = Downsample(2)

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """Map `x` (batch, time, channels) to (batch, time / 2, dim), rounded up."""
        widest = x[:, :, :0]
        for stack, size in zip(self.stacks, self._sizes, strict=True):
            x = stack(x, frames, self._keep_channels(size, frames))
            widest = x if size.dim >= widest.size(2) else torch.cat([x, widest[..., size.dim :]], 2)
        return self.downsample(widest, frames)

    def _keep_channels(self, size: StackSize, frames: Frames) -> Tensor | None:
        """Draw who loses a stack's wide channels, or their upper half. All stacks draw alike."""
        keep = frames.keep(self.name, _WIDE_CHANNEL_DROPOUT, 2)
        if keep is None or size.unmasked_dim >= size.dim:
            return None
        channels = torch.arange(size.dim, device=keep.device)
        has_wide, has_widest = keep.split(1, 2)
        middle = (size.unmasked_dim + size.dim) // 2
        return (channels < size.unmasked_dim) | (has_wide & (has_widest | (channels < middle)))
