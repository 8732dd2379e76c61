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
class Joining:
    """How an update's utterances are joined into windows, like those of a long recording.

    Args:
        share: About the share of the audio that is joined.
        earlier_text: The chance that a window comes with the text before it.
        non_speech: The number of windows of noise that are added for each utterance, up to 1.
    """

    share: float
    earlier_text: float
    non_speech: float


@dataclass(frozen=True)
class Augmentation:
    """The changes to each training utterance, which are made in the order of the fields.

    Args:
        speeds: The factors of speed perturbation. Each epoch draws one for each utterance.
        waveform: Maps samples and their rate to as many samples, as `NoiseMixer` does.
        features: Maps (time, bins) to the same shape, as `SpecAugmentConfig.apply` does.
        view_masks: The masks that `TwoViews` applies to a batch, in place of the loader.
        joining: Joins utterances before their features are made, as Whisper needs.
    """

    speeds: Sequence[float] = (1.0,)
    waveform: Callable[[Samples, int], Samples] | None = None
    features: Callable[[Tensor], Tensor] | None = None
    view_masks: "SpecAugmentConfig | None" = field(default=None, kw_only=True)
    joining: Joining | None = field(default=None, kw_only=True)

    @property
    def spec_augment(self) -> "SpecAugmentConfig | None":
        """The settings of SpecAugment if `features` is exactly that, and otherwise None."""
        is_built_in = getattr(self.features, "__func__", None) is SpecAugmentConfig.apply
        return getattr(self.features, "__self__", None) if is_built_in else None


@dataclass
class SpecAugmentConfig:
    """The `data.spec_augment` settings, and lhotse's SpecAugment under them.

    Attributes:
        probability (probability): The chance that SpecAugment is applied to an utterance at all.
        time_warp (frames of 10 ms): The farthest that the time warp moves a point. 0 turns it off.
        frequency_masks (masks): The number of masks over frequency.
        frequency_mask_bins (mel bins): The limit on the width of each frequency mask.
        time_masks (masks): The largest number of masks over time.
        time_mask_frames (frames of 10 ms): The limit on the width of each time mask.
        time_mask_fraction (fraction): The largest share of an utterance's frames that the time
            masks cover together.
    """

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
        """Return one utterance's `features`, warped and masked.

        Args:
            features: A (time, bins) tensor, which is not changed.
        """
        augmented: Tensor = self._build_transform(*features.shape)(features[None])[0]
        return augmented

    def draw(self, frames: int, bins: int) -> list[int]:
        """Return what `apply` would do to `frames` by `bins`, from the same random numbers.

        The list is for a device to carry out. It has `num_draws` entries: the frame that the warp
        moves and where to, then the start and the end of each frequency mask and of each time
        mask. Entries that are not needed are 0.
        """
        draws = [0] * self.num_draws
        transform = self._build_transform(frames, bins)
        if random.random() > transform.p:
            return draws
        if 0 < self.time_warp < frames - self.time_warp - 1:
            centre = np.random.randint(self.time_warp + 1, frames - self.time_warp)
            draws[0] = centre
            draws[1] = np.random.randint(centre - self.time_warp, centre + self.time_warp + 1)
        max_frames = transform.max_frames_mask_fraction * frames
        count = min(transform.num_frame_masks, math.ceil(max_frames / transform.frames_mask_size))
        max_width = int(min(transform.frames_mask_size, max_frames // count))
        masks = _draw_masks(self.frequency_masks, transform.features_mask_size, bins)
        masks += _draw_masks(count, max_width, frames)
        draws[2 : 2 + len(masks)] = masks
        return draws

    @property
    def num_draws(self) -> int:
        """The length of the list that `draw` returns."""
        return 2 * (1 + self.frequency_masks + max(1, self.time_masks))

    def _build_transform(self, frames: int, bins: int) -> SpecAugment:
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


def _draw_masks(count: int, max_width: int, size: int) -> list[int]:
    widths = torch.randint(0, max_width, (count,))
    starts = (torch.rand(count) * (size - widths)).long()
    return torch.stack([starts, starts + widths], 1).flatten().tolist()


def apply_masks(x: Tensor, lengths: Tensor, bounds: Tensor, frequency_masks: int) -> Tensor:
    """Return a batch in which each utterance's masks are filled with its mean.

    Args:
        x: The (batch, time, bins) features. They are padded with zeros, and the result is too.
        lengths: The (batch, 1) numbers of frames.
        bounds: The start and the end of each mask, as (batch, 2 * masks).
        frequency_masks: How many of the masks are over frequency. They come first.
    """

    def is_masked(bounds: Tensor, size: int) -> Tensor:
        index = torch.arange(size, device=x.device)
        return ((index >= bounds[:, ::2, None]) & (index < bounds[:, 1::2, None])).any(1)

    bins = is_masked(bounds[:, : 2 * frequency_masks], x.size(2))
    times = is_masked(bounds[:, 2 * frequency_masks :], x.size(1))
    means = x.sum((1, 2), keepdim=True) / (lengths[:, None] * x.size(2))
    is_real = torch.arange(x.size(1), device=x.device) < lengths
    return torch.where((bins[:, None] | times[:, :, None]) & is_real[:, :, None], means, x)
