"""Finding where another voice takes over, by its level or by its timbre.

A model adapts to the whole of its window. So it recognises a quiet voice badly beside a loud one,
and two voices less well than each by itself. A step is one of `Levels`, and lasts 10 ms.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.fft import dct, rfft
from scipy.ndimage import maximum_filter1d

from asr_core.audio import Samples
from asr_core.inference.windows.levels import Levels, Mask, find_runs

# A voice's level is this percentile of so many steps of sound, which a knock does not reach.
_LEVEL_PERCENTILE = 85
_LEVEL_STEPS = 150
_LEVEL_CHANGE_DB = 10.0
_LEAP_DB = 15.0  # So large a change justifies a cut even in the middle of speech.
_EDGE_STEPS = 25

_TIMBRE_STEPS = 300  # of voiced sound on each side, if there are so many
_MIN_TIMBRE_STEPS = 100
_TIMBRE_CHANGE = 1.25  # a squared Mahalanobis distance; within one voice, 90 % are lower
_VOICED_BELOW_THE_PEAK_DB = 28.0
_VOICED_ABOVE_THE_BACKGROUND_DB = 5.0
_MIN_DIP_STEPS = 15  # No stop within a word is so long.
_LONG_DIP_STEPS = 80
_MEL_EDGES_HZ = 700 * (np.geomspace(1 + 60 / 700, 1 + 4000 / 700, 41) - 1)
_NUM_CEPSTRA = 24


class Change(NamedTuple):
    """The steps within which a cut would part two voices."""

    first: int
    end: int
    needs_a_pause: bool = False  # whether it is too slight to be worth a cut elsewhere


def find_level_changes(levels: Levels, is_still: Mask) -> Iterator[Change]:
    """Yield the quiet side of each edge between a louder and a quieter voice.

    The steps of `levels` that `is_still` marks are left out.
    """
    steps = np.flatnonzero(~is_still)
    if len(steps) <= 2 * _LEVEL_STEPS:
        return
    sounds = levels.smoothed[steps]
    voices = np.percentile(sliding_window_view(sounds, _LEVEL_STEPS), _LEVEL_PERCENTILE, axis=1)
    rises = voices[_LEVEL_STEPS:] - voices[:-_LEVEL_STEPS]
    while abs(rises).max() >= _LEVEL_CHANGE_DB:
        index = int(abs(rises).argmax())
        rise = float(rises[index])
        is_loud = sounds[index : index + 2 * _LEVEL_STEPS] > voices[index] + rise / 2
        # The edge has the most loud steps on one side, and the fewest on the other.
        balance = np.cumsum(np.sign(rise) * np.where(is_loud, 0.9, -0.1))
        index += int(balance.argmin())
        edge = int(steps[index])
        first = max(0, edge - _EDGE_STEPS) if rise > 0 else edge
        yield Change(first, first + _EDGE_STEPS, needs_a_pause=abs(rise) < _LEAP_DB)
        rises[max(0, index - 2 * _LEVEL_STEPS) : index + 1] = 0  # These all span the same edge.


def find_timbre_changes(
    samples: Samples, rate: int, levels: Levels, known: list[Change]
) -> Iterator[Change]:
    """Yield the gaps between words at which the mean spectrum changes as between two speakers.

    Args:
        samples: The mono audio.
        rate: Its sampling rate in Hz.
        levels: Its levels.
        known: The changes of level. A change of timbre near one of them repeats it, and is left
            out.
    """
    level = levels.smoothed
    threshold = np.maximum(
        maximum_filter1d(level, 2 * _LEVEL_STEPS) - _VOICED_BELOW_THE_PEAK_DB,
        np.percentile(level, 10) + _VOICED_ABOVE_THE_BACKGROUND_DB,
    )
    voiced = np.flatnonzero(level > threshold)
    if len(voiced) < 2 * _MIN_TIMBRE_STEPS:
        return
    cepstra = _compute_cepstra(samples, rate, levels.step, voiced)
    dips = []
    for first, end in find_runs(level <= threshold):
        index = int(voiced.searchsorted(first))
        before = cepstra[max(0, index - _TIMBRE_STEPS) : index]
        after = cepstra[index : index + _TIMBRE_STEPS]
        if end - first >= _MIN_DIP_STEPS and min(len(before), len(after)) >= _MIN_TIMBRE_STEPS:
            # A short dip needs more evidence: it may be within a phrase, where a cut costs words.
            score = _distance(before, after) * min(1, (end - first) / _LONG_DIP_STEPS) ** 0.25
            if score >= _TIMBRE_CHANGE:
                dips.append((score, index, Change(first, end)))
    taken = [int(voiced.searchsorted(each.first)) for each in known if not each.needs_a_pause]
    for _, index, change in sorted(dips, reverse=True):
        if all(abs(index - other) >= _TIMBRE_STEPS for other in taken):
            taken.append(index)
            yield change


def _compute_cepstra(samples: Samples, rate: int, step: int, steps: NDArray[np.intp]) -> np.ndarray:
    """Return the (steps, coefficients) MFCCs of those steps, without the one for the level."""
    frames = sliding_window_view(np.pad(samples, step), 3 * step)[steps * step]
    power = np.square(abs(rfft(frames * np.hanning(3 * step).astype(np.float32))))
    edges = np.unique(np.round(_MEL_EDGES_HZ * 3 * step / rate).clip(max=power.shape[1] - 1))
    bands = np.add.reduceat(power, edges.astype(int), axis=1)[:, :-1]
    return dct(np.log(bands + 1e-12), norm="ortho")[:, 1 : 1 + _NUM_CEPSTRA]


def _distance(before: np.ndarray, after: np.ndarray) -> float:
    """Compare the two means. Fewer steps differ more by chance, and so count for less."""
    shift = before.mean(axis=0) - after.mean(axis=0)
    spread = np.cov(before.T) + np.cov(after.T) + 1e-6 * np.eye(len(shift))
    weight = 2 / (_TIMBRE_STEPS / len(before) + _TIMBRE_STEPS / len(after))
    return float(weight * shift @ np.linalg.solve(spread, shift))
