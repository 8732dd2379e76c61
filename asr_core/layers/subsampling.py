"""Convolutional subsampling by four."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from asr_core.kernels.first_layer import PATCH, first_layer
from asr_core.layers import packing, portable
from asr_core.layers.recompute import Recomputable

_RECEPTIVE_FIELD = 7
_MIN_PRODUCT_CHANNELS = 128  # With fewer, torch's convolutions are faster than matrix products.
_CHUNK_ELEMENTS = 1 << 21

SUBSAMPLING = 4  # feature frames for each encoder frame
LOOKAHEAD = 3  # C encoder frames take SUBSAMPLING * C + LOOKAHEAD feature frames.
FRAME_MS = 40  # the duration of an encoder frame, over features every 10 ms


class ConvSubsampling(Recomputable):
    """Subsampling by four, with two 3x3 convolutions of stride 2 and a linear layer.

    The convolutions are unpadded, so no valid frame sees padding.

    Args:
        num_bins: The size of a feature frame.
        channels: The channels of both convolutions.
        dim: The size of the output.
    """

    def __init__(self, num_bins: int, channels: int, dim: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, channels, 3, stride=2)
        self.second = nn.Conv2d(channels, channels, 3, stride=2)
        self.project = nn.Linear(channels * (((num_bins - 1) // 2 - 1) // 2), dim)

    @staticmethod
    def output_lengths(lengths: Tensor) -> Tensor:
        """Return the number of encoder frames for each of the `lengths` in feature frames."""
        return (((lengths - 1) // 2 - 1) // 2).clamp(min=0)

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` (batch, time, bins) to (batch, about time / 4, dim)."""
        if packing.current():
            return self._forward_packed(features[0])[None]
        missing = torch.sym_max(0, _RECEPTIVE_FIELD - features.size(1))
        if portable.is_enabled() or missing:
            features = F.pad(features, (0, 0, 0, missing))
        is_wide = self.first.out_channels >= _MIN_PRODUCT_CHANNELS
        if is_wide and features.device.type == "cpu" and not portable.is_enabled():
            return self._forward_as_products(features)
        x = self.second(self.first(features[:, None]).relu_()).relu_()
        return self.project(x.transpose(1, 2).flatten(2))

    def _forward_as_products(self, features: Tensor) -> Tensor:
        """Convolve by matrix products, a few frames at a time, so that all stays in the cache.

        The first layer's output is by far the largest, and the cheapest. So it is computed for each
        window of the second by itself, and once more in the backward pass.
        """
        fields = features.unfold(1, _RECEPTIVE_FIELD, 4).unfold(2, _RECEPTIVE_FIELD, 4)
        batch, frames, bands = fields.shape[:3]
        # The patches are (positions of the second layer, its 9 taps, the 9 taps of the first).
        patches = fields.unfold(3, 3, 2).unfold(4, 3, 2).reshape(-1, 9, 9)
        patches = F.pad(patches, (0, 1), value=1.0)  # for the bias
        second = self.second.weight.permute(0, 2, 3, 1).flatten(1)
        weights = self._first_weight_by_tap(), second, self.second.bias
        options: Any = {"use_reentrant": False, "preserve_rng_state": False}
        chunks = patches.split(max(1, _CHUNK_ELEMENTS // second.size(1)))
        x = torch.cat([checkpoint(_convolve, chunk, *weights, **options) for chunk in chunks])
        return self._project(x.relu_().view(batch, frames, bands, -1))

    def _forward_packed(self, features: Tensor) -> Tensor:
        """Map (4 * frames + 3, bins) to (frames, dim) in windows, as one long image is slow."""
        step = 4 * packing.WINDOW
        windows = features.to(packing.product_dtype(features)).unfold(0, step + 3, step).mT
        taps = windows.unfold(1, 3, 2).unfold(2, 3, 2).flatten(3)
        patches = F.pad(F.pad(taps, (0, 1), value=1.0), (0, PATCH - 10))
        weight = F.pad(self._first_weight_by_tap(), (0, 0, 0, PATCH - 10))
        x = first_layer(patches.flatten(0, 2), weight).unflatten(0, taps.shape[:3])
        second = self.second.weight.contiguous(memory_format=torch.channels_last)
        x = F.conv2d(x.permute(0, 3, 1, 2), second, stride=2).permute(0, 2, 3, 1)
        x = (x + cast(Tensor, self.second.bias)).to(x.dtype).relu()
        # With another dtype than LayerNorm's output, the first block would be compiled by itself.
        return self._project(x.flatten(0, 1)).to(features.dtype)

    def _first_weight_by_tap(self) -> Tensor:
        """Return (9 taps and the bias, channels), whose gradient is five times as fast."""
        return torch.cat([self.first.weight.flatten(1).T, self.first.get_parameter("bias")[None]])

    def _project(self, x: Tensor) -> Tensor:
        """Map (..., bands, channels) to (..., dim)."""
        by_band = self.project.weight.unflatten(1, (-1, x.size(-2))).transpose(1, 2).flatten(1)
        return F.linear(x.flatten(-2), by_band, self.project.bias)


def _convolve(patches: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
    hidden = (patches.flatten(0, 1) @ first).relu_()
    return F.linear(hidden.view(len(patches), -1), second, bias)
