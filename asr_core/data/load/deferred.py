"""What a loader worker tells the device, when it leaves the features for the device to compute."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr_core.data.load.plan import Item
from asr_core.features.augment import Augmentation
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.features.extractor import FeatureExtractor

MARGIN = 16  # the zeros before and after an utterance's samples: more than any filter reaches


class DeferredFeatures(NamedTuple):
    """The numbers that `FrontEnd` needs, besides an utterance's samples, for its features."""

    num_frames: int
    num_samples: int  # after speed perturbation
    source_rate: int  # Resampling from this rate to that of the features gives the speed.
    mask_draws: list[int]  # from `SpecAugmentConfig.draw`; empty without SpecAugment


def defer_features(
    num_samples: int, item: Item, extractor: FeatureExtractor, augmentation: Augmentation
) -> DeferredFeatures:
    """Work out the sizes of an utterance's features, and draw its masks as a worker would.

    Args:
        num_samples: The length of its audio, before speed perturbation.
        item: Its speed, and whether it is augmented.
        extractor: The log-mel extractor that the device imitates.
        augmentation: The settings of SpecAugment, if there are any.
    """
    rate = extractor.config.sampling_rate
    source_rate = round(rate * item.speed)
    if source_rate != rate:  # lhotse rounds the length in single precision too.
        num_samples = math.ceil(np.float32(num_samples * rate / source_rate))
    hop = rate // FRAMES_PER_SECOND
    num_frames = (max(num_samples, extractor.min_samples) + hop // 2) // hop
    spec_augment = augmentation.spec_augment
    if spec_augment is None:
        mask_draws = []
    elif item.epoch is None:
        mask_draws = [0] * spec_augment.num_draws
    else:
        mask_draws = spec_augment.draw(num_frames, extractor.config.num_bins)
    return DeferredFeatures(num_frames, num_samples, source_rate, mask_draws)


def stack_deferred(utterances: Sequence[DeferredFeatures]) -> NDArray[np.void]:
    """Return a structured array with a row for each of the `utterances`, and the same fields.

    The rank selects rows and reads fields of it without visiting each utterance.
    """
    fields = [
        ("num_frames", np.int64),
        ("num_samples", np.int64),
        ("source_rate", np.int64),
        ("mask_draws", np.int64, (len(utterances[0].mask_draws),)),
    ]
    return np.array(utterances, fields)
