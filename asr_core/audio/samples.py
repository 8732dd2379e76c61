"""Mixing channels down, and changing the rate."""

import numpy as np
from lhotse.augmentation import Resample
from numpy.typing import NDArray

Samples = NDArray[np.float32]
Weights = tuple[float, ...]  # The weight of each channel in a downmix.
_INVERTED_CORRELATION = -0.3  # Two microphones in one room hardly fall below this.


def to_mono(audio: np.ndarray, downmix: Weights | None = None) -> Samples:
    """Mix `audio` of (channels, time) or (time,) down to (time,).

    Without the `downmix` of a known layout this is the mean, once channels of opposite polarity
    have been inverted.
    """
    audio = np.atleast_2d(audio)
    if downmix:
        return np.einsum("c,ct->t", np.array(downmix, np.float32), audio)
    if min(audio.shape) > 1:
        signs = detect_polarities(audio)
        if signs.min() < 0:
            audio = audio * signs[:, None]
    return audio.mean(axis=0, dtype=np.float32)


def detect_polarities(audio: np.ndarray) -> Samples:
    """Return 1 or -1 for each channel of `audio`, which is (channels, time).

    Each channel follows the earlier one that is most like it.
    """
    audio = audio.astype(np.float32, copy=False)
    # Hiss hides the speech in the slopes, and hum hides it in the samples.
    by_samples = _correlations(audio - audio.mean(axis=1, keepdims=True))
    by_slopes = _correlations(np.diff(audio))
    correlations = np.minimum(by_samples, by_slopes)
    signs = np.ones(len(audio), np.float32)
    for channel in range(1, len(audio)):
        similarity = signs[:channel] * correlations[channel, :channel]
        if similarity[np.abs(similarity).argmax()] < _INVERTED_CORRELATION:
            signs[channel] = -1
    return signs


def _correlations(audio: np.ndarray) -> NDArray[np.float64]:
    # `@` would call OpenBLAS, which ends the process if a memory cap denies it a buffer.
    products = np.einsum("at,bt->ab", audio, audio).astype(np.float64)
    norms = np.sqrt(products.diagonal()) + 1e-20
    return products / np.outer(norms, norms)


def resample(samples: Samples, rate: int, wanted: int) -> Samples:
    """Convert `samples` of (time,) from `rate` to the `wanted` rate, both in Hz."""
    if rate == wanted:
        return samples
    return Resample(rate, wanted)(samples[None])[0].astype(np.float32, copy=False)
