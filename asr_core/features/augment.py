"""Augmentation. It draws from the global generators, which the reader seeds for each utterance."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from lhotse.dataset import SpecAugment
from torch import Tensor

from asr_core.audio import Samples
from asr_core.errors import require, require_not_negative, require_positive


@dataclass(frozen=True)
class Augmentation:
    speeds: Sequence[float] = (1.0,)
    waveform: Callable[[Samples, int], Samples] | None = None  # samples, rate -> as many samples
    features: Callable[[Tensor], Tensor] | None = None  # (time, bins) -> (time, bins)
    view_masks: "SpecAugmentConfig | None" = field(default=None, kw_only=True)  # for `TwoViews`

    @property
    def spec_augment(self) -> "SpecAugmentConfig | None":
        """Its settings, if `features` is that and nothing else."""
        is_ours = getattr(self.features, "__func__", None) is SpecAugmentConfig.apply
        return getattr(self.features, "__self__", None) if is_ours else None


@dataclass
class SpecAugmentConfig:
    probability: float = 0.5
    time_warp: int = 80
    frequency_masks: int = 2
    frequency_mask_bins: int = 27
    time_masks: int = 2
    time_mask_frames: int = 100
    time_mask_fraction: float = 0.2

    def __post_init__(self) -> None:
        section = "data.spec_augment"
        require_not_negative(section, self, "time_warp", "frequency_masks", "time_masks")
        require_positive(section, self, "frequency_mask_bins", "time_mask_frames")
        for name in ("probability", "time_mask_fraction"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"{section}.{name}", value, "from 0 to 1")

    def apply(self, features: Tensor) -> Tensor:
        """SpecAugment for one utterance's (time, bins)."""
        augmented: Tensor = self._lhotse(*features.shape)(features[None])[0]
        return augmented

    def draw(self, frames: int, bins: int) -> list[int]:
        """What `apply` would do, from the same random numbers, for a device to carry out.

        That is the frame that the warp moves and where to; then the start and the end of each
        frequency mask, and of each time mask.
        """
        drawn, how = [0] * self.draws, self._lhotse(frames, bins)
        if random.random() > how.p:
            return drawn
        if 0 < (reach := self.time_warp) < frames - reach - 1:
            drawn[0] = centre = np.random.randint(reach + 1, frames - reach)
            drawn[1] = np.random.randint(centre - reach, centre + reach + 1)
        most = how.max_frames_mask_fraction * frames
        count = min(how.num_frame_masks, math.ceil(most / how.frames_mask_size))
        masks = _masks(self.frequency_masks, how.features_mask_size, bins)
        masks += _masks(count, int(min(how.frames_mask_size, most // count)), frames)
        drawn[2 : 2 + len(masks)] = masks
        return drawn

    @property
    def draws(self) -> int:
        return 2 * (1 + self.frequency_masks + max(1, self.time_masks))

    def _lhotse(self, frames: int, bins: int) -> SpecAugment:
        # lhotse fails on time masks of no frames, so there one mask of one frame, which is
        # always drawn empty, stands for none.
        masks = min(self.time_masks, int(frames * self.time_mask_fraction))
        return SpecAugment(
            time_warp_factor=self.time_warp,
            num_feature_masks=self.frequency_masks,
            features_mask_size=min(self.frequency_mask_bins, bins),
            num_frame_masks=masks or 1,
            frames_mask_size=self.time_mask_frames if masks else 1,
            max_frames_mask_fraction=self.time_mask_fraction if masks else 1.0,
            p=self.probability,
        )


def _masks(count: int, widest: int, size: int) -> list[int]:
    widths = torch.randint(0, widest, (count,))
    starts = (torch.rand(count) * (size - widths)).long()
    return torch.stack([starts, starts + widths], 1).flatten().tolist()


def masked(x: Tensor, lengths: Tensor, bounds: Tensor, frequency_masks: int) -> Tensor:
    """Fill masks with each utterance's mean. `x` (batch, time, bins) stays padded with zeros.

    `lengths` is (batch, 1). `bounds` has each mask's start and end, first those over frequency.
    """

    def within(bounds: Tensor, size: int) -> Tensor:
        at = torch.arange(size, device=x.device)
        return ((at >= bounds[:, ::2, None]) & (at < bounds[:, 1::2, None])).any(1)

    bins = within(bounds[:, : 2 * frequency_masks], x.size(2))
    times = within(bounds[:, 2 * frequency_masks :], x.size(1))
    means = x.sum((1, 2), keepdim=True) / (lengths[:, None] * x.size(2))
    is_real = torch.arange(x.size(1), device=x.device) < lengths
    return torch.where((bins[:, None] | times[:, :, None]) & is_real[:, :, None], means, x)
