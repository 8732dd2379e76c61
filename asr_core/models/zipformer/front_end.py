"""The convolutions at the input, which give 50 frames a second."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.layers import Recomputable, portable
from asr_core.models.zipformer.frames import Frames, Named
from asr_core.models.zipformer.parts import SWOOSH_L, SWOOSH_R, BiasNorm, scaled_linear
from asr_core.models.zipformer.shaping import Balancer, Whiten

REACH = 3  # The ConvNeXt branch sees so many frames to each side.
LOOKAHEAD = 7 + 2 * REACH  # In a stream, C frames take 2 C + LOOKAHEAD feature frames.
_MIN_FEATURES = 9
_FIRST_GRADIENT_SCALE = 0.2  # This keeps the first weights' gradient from overflowing in fp16.


def output_lengths(lengths: Tensor) -> Tensor:
    """Return the front end's number of frames for each of the `lengths` in feature frames."""
    return ((lengths - 7) // 2).clamp(min=0)


class FrontEnd(Named, Recomputable):
    """Three convolutions, a ConvNeXt branch and a projection. Images are channels-last.

    Args:
        num_bins: The size of a feature frame.
        channels: The channels of the three convolutions.
        dim: The size of the output.
    """

    def __init__(self, num_bins: int, channels: Sequence[int], dim: int) -> None:
        super().__init__()
        first, second, third = channels
        self.bands = ((num_bins - 1) // 2 - 1) // 2
        self.first = nn.Conv2d(1, first, 3, padding=(0, 1))
        self.second = nn.Conv2d(first, second, 3, stride=2)
        self.third = nn.Conv2d(second, third, 3, stride=(1, 2))
        self.balancers = nn.ModuleList(Balancer((0.05, 0.95), (0.2, x)) for x in (1.0, 4.0, 4.0))
        self.depthwise = nn.Conv2d(third, third, 2 * REACH + 1, padding=REACH, groups=third)
        self.expand = nn.Linear(third, 3 * third)
        self.hidden_balancer = Balancer((0.3, 1.0), (0.75, 5.0))
        self.project = scaled_linear(3 * third, third, 0.01)
        self.sum_balancer = Balancer((0.4, 0.6), (1.0, 6.0))
        self.sum_whiten = Whiten((5.0, 5.0))
        self.output = nn.Linear(third * self.bands, dim)
        self.output_whiten = Whiten((4.0, 8.0), 0.02)
        self.norm = BiasNorm(dim)

    def forward(self, features: Tensor, given: Frames) -> tuple[Tensor, Frames]:
        """Map `features` (batch, time, bins) to (batch, about time / 2, dim) and its layout."""
        x, frames = self._convolve(features, given)
        x = x * frames.valid[..., None].to(x.dtype)  # The branch must not see the padding.
        if frames.step:
            x, mixed = self._mix_with_past(x, frames)
            frames = replace(frames, lengths=frames.lengths.clamp(max=x.size(1)), time=x.size(1))
        else:
            mixed = self._mix(x)
        branch = SWOOSH_L.then(self.project, self.hidden_balancer(self.expand(mixed), frames))
        keep = frames.keep(self.name, {0: 0.2, 20_000: 0.015})
        x = x + branch if keep is None else torch.addcmul(x, branch, keep[..., None])
        x = self.sum_whiten(self.sum_balancer(x, frames), frames)
        by_band = self.output.weight.unflatten(1, (-1, self.bands)).transpose(1, 2).flatten(1)
        x = F.linear(x.flatten(2), by_band, self.output.bias)
        x = self.norm(self.output_whiten(x, frames))
        factors = frames.channel_dropout(f"{self.name}.dropout", x)
        return (x if factors is None else x * factors), frames

    @torch.no_grad()
    def amplify(self) -> None:
        """Scale the first weights so that normalised features reach the activations' bends."""
        layers = self.first, self.second, self.third, self.depthwise, self.expand
        for layer, gain in zip(layers, (2.5, 5.0, 5.0, 2.0, 6.0), strict=True):
            layer.get_parameter("weight").mul_(gain)

    def _convolve(self, features: Tensor, given: Frames) -> tuple[Tensor, Frames]:
        """Return (batch, time, bands, channels). No valid frame sees padding."""
        missing = torch.sym_max(0, _MIN_FEATURES - features.size(1))
        if portable.is_enabled() or missing:
            features = F.pad(features, (0, 0, 0, missing))
        x = features[..., None]
        frames = given
        convolutions = self.first, self.second, self.third
        for convolution, balancer in zip(convolutions, self.balancers, strict=True):
            x = convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            if convolution is self.first and x.requires_grad and self.training:
                x.register_hook(lambda gradient: _FIRST_GRADIENT_SCALE * gradient)
            lengths = ((frames.lengths - 3) // convolution.stride[0] + 1).clamp(min=0)
            frames = replace(frames, lengths=lengths, time=x.size(1))
            x = SWOOSH_R(balancer(x, frames))
        return x, frames

    def _mix_with_past(self, x: Tensor, frames: Frames) -> tuple[Tensor, Tensor]:
        """Return a stream's chunk without the frames that it looks ahead, and its convolution."""
        assert frames.step
        chunk = x[:, :-REACH]
        known = frames.step.with_past("front end", chunk.flatten(2), REACH)
        extended = torch.cat([known.unflatten(2, x.shape[2:]), x[:, -REACH:]], 1)
        return chunk, self._mix(extended)[:, REACH:-REACH]

    def _mix(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # See `convolve_depthwise`.
            image = x.to(self.depthwise.weight.dtype) if x.is_cpu else x
            return self.depthwise(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
