"""Two views of each utterance, which differ in their masks alone."""

from dataclasses import replace

import numpy as np
import torch

from asr_core.data.load.batch import Batch
from asr_core.data.prepare.preparation import TrainingData
from asr_core.features.augment import Augmentation, SpecAugmentConfig, masked
from asr_core.seeds import derive_seed, mixed


def for_two_views(data: TrainingData) -> TrainingData:
    """The same, but its loader leaves SpecAugment's masks to `TwoViews`, and only warps."""
    if not (settings := data.augmentation.spec_augment):
        return data
    warping = replace(settings, frequency_masks=0, time_masks=0)
    augmentation = replace(data.augmentation, features=warping.apply, view_masks=settings)
    return replace(data, augmentation=augmentation)


class TwoViews:
    """Masks a batch twice, with `time_masking` times SpecAugment's masks over time.

    They follow from the seed, the step and the utterance, so no split changes them. If the data
    has no SpecAugment, the views are alike, and only dropout sets them apart.
    """

    def __init__(self, augmentation: Augmentation, seed: int, *, time_masking: float = 2.5) -> None:
        self._seed, self._settings = seed, augmentation.view_masks
        if settings := self._settings:
            count = round(time_masking * settings.time_masks)
            fraction = min(1.0, time_masking * settings.time_mask_fraction)
            self._settings = replace(settings, time_masks=count, time_mask_fraction=fraction)

    def __call__(self, batch: Batch) -> list[Batch]:
        x, lengths = batch.features, batch.feature_lengths
        if not self._settings or x.size(2) == 1:  # a waveform's model has masks of its own
            return [replace(batch, features=x.clone()), batch]
        seeds = [derive_seed(self._seed, batch.step, "views", name) for name in batch.ids]
        bounds = _bounds(self._settings, np.array(seeds, np.uint64), lengths.numpy(), x.size(2))
        views = torch.from_numpy(bounds).to(x.device, non_blocking=True)
        lengths = lengths.to(x.device, non_blocking=True)[:, None]
        count = self._settings.frequency_masks
        return [replace(batch, features=masked(x, lengths, each, count)) for each in views]


def _bounds(how: SpecAugmentConfig, seeds: np.ndarray, frames: np.ndarray, bins: int) -> np.ndarray:
    """(2, batch, 2 * masks): each one's start and end, by `SpecAugmentConfig.draw`'s rules."""
    is_time = np.arange(how.frequency_masks + how.time_masks) >= how.frequency_masks
    numbers = np.arange(1, 1 + 3 * 2 * len(is_time), dtype=np.uint64).reshape(3, 2, 1, -1)
    every = np.broadcast_to(numbers, (3, 2, len(seeds), len(is_time)))
    chance, width, start = (mixed(seeds[:, None], every) >> np.uint64(11)) / 2.0**53
    most = how.time_mask_fraction * frames[:, None]
    count = np.minimum(how.time_masks, np.ceil(most / how.time_mask_frames)).clip(min=1)
    widest = np.minimum(how.time_mask_frames, most // count)
    is_drawn = (chance[:, :, :1] < how.probability) & (is_time.cumsum() <= count)
    width = np.floor(width * np.where(is_time, widest, min(how.frequency_mask_bins, bins)))
    start = np.floor(start * (np.where(is_time, frames[:, None], bins) - width))
    return (
        np.stack([start, start + width * is_drawn], 3).reshape(2, len(seeds), -1).astype(np.int64)
    )
