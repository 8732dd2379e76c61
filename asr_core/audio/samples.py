"""Mixing channels down, and changing the rate."""

import numpy as np
from lhotse.augmentation import Resample
from numpy.typing import NDArray

Samples = NDArray[np.float32]
Weights = tuple[float, ...]  # of each channel in a downmix
_OPPOSED = -0.3  # a correlation that two microphones in one room hardly reach


def mono(audio: np.ndarray, downmix: Weights | None = None) -> Samples:
    """Mix (channels, time) or (time,) down to (time,).

    Without the `downmix` of a known layout this is the mean, once channels of opposite polarity
    have been turned over.
    """
    audio = np.atleast_2d(audio)
    if downmix:
        return np.einsum("c,ct->t", np.array(downmix, np.float32), audio)
    if min(audio.shape) > 1 and (signs := polarities(audio)).min() < 0:
        audio = audio * signs[:, None]
    return audio.mean(axis=0, dtype=np.float32)


def polarities(audio: np.ndarray) -> Samples:
    """Return 1 or -1 for each channel. Each follows the earlier one that is most like it."""
    audio = audio.astype(np.float32, copy=False)
    # Hiss hides the speech in the slopes, and hum hides it in the samples.
    both = _correlations(audio - audio.mean(axis=1, keepdims=True)), _correlations(np.diff(audio))
    pairs, signs = np.minimum(*both), np.ones(len(audio), np.float32)
    for channel in range(1, len(audio)):
        likeness = signs[:channel] * pairs[channel, :channel]
        if likeness[np.abs(likeness).argmax()] < _OPPOSED:
            signs[channel] = -1
    return signs


def _correlations(audio: np.ndarray) -> NDArray[np.float64]:
    # Not `@`: if OpenBLAS cannot allocate its buffer under a cap, it ends the process.
    products = np.einsum("at,bt->ab", audio, audio).astype(np.float64)
    sizes = np.sqrt(products.diagonal()) + 1e-20
    return products / np.outer(sizes, sizes)


def resample(samples: Samples, rate: int, wanted: int) -> Samples:
    if rate == wanted:
        return samples
    return Resample(rate, wanted)(samples[None])[0].astype(np.float32, copy=False)
