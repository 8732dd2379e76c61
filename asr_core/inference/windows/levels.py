"""The level of audio over time, from which it is decided where to cut."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.signal import butter, sosfilt

from asr_core.audio import Samples

SMOOTHED_STEPS = 5
_STEP_SECONDS = 0.01
_VOICE_HZ = 200.0, 2000.0  # In this band a voice stands out most from hum and hiss.
# The first percentile is the background's level, and the other two measure its spread.
_BACKGROUND_PERCENTILES = 10, 2, 15
# A sound is in the foreground if it exceeds the background by so many spreads, or so many dB.
_FOREGROUND_SPREADS = 5.0
_FOREGROUND_DB = 12.0
Decibels = NDArray[np.float64]
Mask = NDArray[np.bool_]
Span = tuple[int, int]


class Levels(NamedTuple):
    """The level within the band of a voice, for each step of 10 ms."""

    step: int  # in samples
    raw: Decibels
    smoothed: Decibels

    @classmethod
    def measure(cls, samples: Samples, rate: int) -> "Levels":
        """Measure `samples` at `rate` Hz, of which there must be at least one."""
        step = max(1, round(_STEP_SECONDS * rate))
        band = np.minimum(_VOICE_HZ, (0.2 * rate, 0.45 * rate))
        voice = sosfilt(butter(2, band, "bandpass", fs=rate, output="sos"), samples - samples[0])
        count = max(1, len(voice) // step)
        power = np.square(voice[: count * step]).reshape(count, -1).mean(axis=1)
        neighbours = sliding_window_view(np.pad(power, SMOOTHED_STEPS // 2, "edge"), SMOOTHED_STEPS)
        return cls(step, _to_decibels(power), _to_decibels(neighbours.mean(axis=1)))

    @property
    def foreground(self) -> float:
        """The level in dB above which a sound stands out from even a varying background."""
        background, low, high = np.percentile(self.smoothed, _BACKGROUND_PERCENTILES)
        return float(background + min(_FOREGROUND_DB, _FOREGROUND_SPREADS * (high - low)))


def find_digital_silences(samples: Samples, min_length: float) -> list[Span]:
    """Find the spans in which `min_length` or more `samples` are all the same."""
    changes = np.flatnonzero(np.diff(samples, prepend=np.nan, append=np.nan))
    long = np.flatnonzero(np.diff(changes) >= min_length)
    return [(int(changes[n]), int(changes[n + 1])) for n in long]


def find_quietest(samples: Samples, width: int) -> int:
    """Return the middle of the stretch of `width` `samples` that varies least."""
    width = max(1, min(width, len(samples) // 2))
    energy = np.cumsum(np.square(np.diff(samples, prepend=samples[0])), dtype=np.float64)
    if len(samples) <= 1:
        return 0
    return int((energy[width:] - energy[:-width]).argmin()) + width // 2


def find_runs(mask: Mask) -> list[list[int]]:
    """Return the start and the end of each run of true values in `mask`."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _to_decibels(power: NDArray[np.float64]) -> Decibels:
    return 10 * np.log10(power.clip(min=1e-15))
