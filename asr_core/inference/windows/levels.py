"""The level of audio over time, from which it is decided where to cut."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.signal import butter, sosfilt

from asr_core.audio import Samples

SMOOTHED_STEPS = 5
_STEP_SECONDS = 0.01
_VOICE_HZ = 200.0, 2000.0  # here a voice stands out most from hum and hiss
# The background's level, and the two between which it wavers, are these percentiles.
_BACKGROUND_PERCENTILES = 10, 2, 15
_WAVERINGS = 5.0  # a sound stands out if it is so many of those above the background,
_STANDS_OUT_DB = 12.0  # or else by this much
Decibels = NDArray[np.float64]
Marks = NDArray[np.bool_]
Span = tuple[int, int]


class Levels(NamedTuple):
    """The level within the band of a voice, for each step of 10 ms."""

    step: int  # in samples
    raw: Decibels
    smoothed: Decibels

    @classmethod
    def of(cls, samples: Samples, rate: int) -> "Levels":
        """Measure one sample or more."""
        step = max(1, round(_STEP_SECONDS * rate))
        band = np.minimum(_VOICE_HZ, (0.2 * rate, 0.45 * rate))
        voice = sosfilt(butter(2, band, "bandpass", fs=rate, output="sos"), samples - samples[0])
        count = max(1, len(voice) // step)
        power = np.square(voice[: count * step]).reshape(count, -1).mean(axis=1)
        around = sliding_window_view(np.pad(power, SMOOTHED_STEPS // 2, "edge"), SMOOTHED_STEPS)
        return cls(step, _decibels(power), _decibels(around.mean(axis=1)))

    @property
    def foreground(self) -> float:
        """The level above which a sound stands out from the background, however that wavers."""
        background, low, high = np.percentile(self.smoothed, _BACKGROUND_PERCENTILES)
        return float(background + min(_STANDS_OUT_DB, _WAVERINGS * (high - low)))


def digital_silences(samples: Samples, least: float) -> list[Span]:
    """Find where `least` samples or more are all the same."""
    changes = np.flatnonzero(np.diff(samples, prepend=np.nan, append=np.nan))
    long = np.flatnonzero(np.diff(changes) >= least)
    return [(int(changes[n]), int(changes[n + 1])) for n in long]


def quietest(samples: Samples, width: int) -> int:
    """Return the middle of the stretch of `width` samples that varies least."""
    width = max(1, min(width, len(samples) // 2))
    energy = np.cumsum(np.square(np.diff(samples, prepend=samples[0])), dtype=np.float64)
    return int((energy[width:] - energy[:-width]).argmin()) + width // 2 if len(samples) > 1 else 0


def runs(marks: Marks) -> list[list[int]]:
    """Return the first place and the end of each run of true marks."""
    return np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2).tolist()


def _decibels(power: NDArray[np.float64]) -> Decibels:
    return 10 * np.log10(power.clip(min=1e-15))
