"""Convolutional subsampling by four."""

from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.layers.recompute import Recomputable

_RECEPTIVE_FIELD = 7


class ConvSubsampling(Recomputable):
    """Two 3x3 convolutions of stride 2. They are unpadded, so no valid frame sees padding."""

    def __init__(self, num_bins: int, channels: int, dim: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, channels, 3, stride=2)
        self.second = nn.Conv2d(channels, channels, 3, stride=2)
        self.project = nn.Linear(channels * (((num_bins - 1) // 2 - 1) // 2), dim)

    @staticmethod
    def output_lengths(lengths: Tensor) -> Tensor:
        return (((lengths - 1) // 2 - 1) // 2).clamp(min=0)

    def forward(self, features: Tensor) -> Tensor:
        """(batch, time, bins) -> (batch, about time / 4, dim)."""
        if features.size(1) < _RECEPTIVE_FIELD:
            features = F.pad(features, (0, 0, 0, _RECEPTIVE_FIELD - features.size(1)))
        x = self.second(self.first(features[:, None]).relu_()).relu_()
        return self.project(x.transpose(1, 2).flatten(2))
