"""What a loader worker tells the device, when it leaves the features for the device to compute."""

import math

import numpy as np

from asr_core.data.load.plan import Item
from asr_core.features.augment import Augmentation
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.features.extractor import FeatureExtractor

MARGIN = 16  # the zeros before and after an utterance's samples: more than any filter reaches


def left_to_do(
    samples: int, item: Item, extractor: FeatureExtractor, augmentation: Augmentation
) -> list[int]:
    """Its frames, its samples once at its speed, the rate that gives that, and its SpecAugment."""
    rate, bins = extractor.config.sampling_rate, extractor.config.num_bins
    source, hop = round(rate * item.speed), rate // FRAMES_PER_SECOND
    if source != rate:
        samples = math.ceil(np.float32(samples * rate / source))  # rounded as lhotse rounds it
    frames, drawn = (max(samples, extractor.min_samples) + hop // 2) // hop, []
    if settings := augmentation.spec_augment:
        drawn = [0] * settings.draws if item.epoch is None else settings.draw(frames, bins)
    return [frames, samples, source, *drawn]
