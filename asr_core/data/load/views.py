"""Two views of each utterance, which differ in their masks alone."""

from dataclasses import replace

import numpy as np
import torch

from asr_core.data.load.batch import Batch
from asr_core.data.prepare.preparation import TrainingData
from asr_core.features.augment import Augmentation, SpecAugmentConfig, apply_masks
from asr_core.seeds import derive_seed, splitmix64


def for_two_views(data: TrainingData) -> TrainingData:
    """Return data whose loader only warps, and leaves SpecAugment's masks to `TwoViews`.

    Args:
        data: The training data. Without SpecAugment they are returned as they are.
    """
    settings = data.augmentation.spec_augment
    if settings is None:
        return data
    warping = replace(settings, frequency_masks=0, time_masks=0)
    augmentation = replace(data.augmentation, features=warping.apply, view_masks=settings)
    return replace(data, augmentation=augmentation)


class TwoViews:
    """A transform that masks a batch twice, for a consistency loss.

    The masks follow from the seed, the step and the utterance, so no split of a batch changes
    them. If the data have no SpecAugment, the views are alike, and differ only by dropout.

    Args:
        augmentation: That of the data which `for_two_views` has returned.
        seed: The run's seed.
        time_masking: The factor on SpecAugment's number of masks over time, and on their share.
    """

    def __init__(self, augmentation: Augmentation, seed: int, *, time_masking: float = 2.5) -> None:
        self._seed = seed
        settings = augmentation.view_masks
        if settings:
            count = round(time_masking * settings.time_masks)
            fraction = min(1.0, time_masking * settings.time_mask_fraction)
            settings = replace(settings, time_masks=count, time_mask_fraction=fraction)
        self._settings = settings

    def __call__(self, batch: Batch) -> list[Batch]:
        """Return the two views of `batch`."""
        x = batch.features
        if not self._settings or x.size(2) == 1:  # A model of waveforms has masks of its own.
            return [replace(batch, features=x.clone()), batch]
        seeds = [derive_seed(self._seed, batch.step, "views", name) for name in batch.ids]
        frames = batch.feature_lengths.numpy()
        bounds = _draw_bounds(self._settings, np.array(seeds, np.uint64), frames, x.size(2))
        views = torch.from_numpy(bounds).to(x.device, non_blocking=True)
        lengths = batch.feature_lengths.to(x.device, non_blocking=True)[:, None]
        count = self._settings.frequency_masks
        return [replace(batch, features=apply_masks(x, lengths, view, count)) for view in views]


def _draw_bounds(
    config: SpecAugmentConfig, seeds: np.ndarray, frames: np.ndarray, bins: int
) -> np.ndarray:
    """Return the masks' starts and ends as (2, batch, 2 * masks), by SpecAugment's rules."""
    num_masks = config.frequency_masks + config.time_masks
    is_time = np.arange(num_masks) >= config.frequency_masks
    # Three uniform numbers are drawn for each view, utterance and mask.
    counters = np.arange(1, 1 + 3 * 2 * num_masks, dtype=np.uint64).reshape(3, 2, 1, -1)
    counters = np.broadcast_to(counters, (3, 2, len(seeds), num_masks))
    chance, width, start = (splitmix64(seeds[:, None], counters) >> np.uint64(11)) / 2.0**53
    max_frames = config.time_mask_fraction * frames[:, None]
    count = np.minimum(config.time_masks, np.ceil(max_frames / config.time_mask_frames)).clip(min=1)
    max_width = np.minimum(config.time_mask_frames, max_frames // count)
    is_applied = (chance[:, :, :1] < config.probability) & (is_time.cumsum() <= count)
    width = np.floor(width * np.where(is_time, max_width, min(config.frequency_mask_bins, bins)))
    start = np.floor(start * (np.where(is_time, frames[:, None], bins) - width))
    end = np.where(is_applied, start + width, start)
    return np.stack([start, end], 3).reshape(2, len(seeds), -1).astype(np.int64)
