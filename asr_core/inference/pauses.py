"""Finding the pauses in audio, by its level alone."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from asr_core.audio import Samples

_STEP_SECONDS = 0.01
_SMOOTHED_STEPS = 5
_STILL_STEPS, _STILL_DB = 50, 8.0  # even faint speech varies by more than this in such a time
_PAUSE_STEPS = 50
_BELOW_THE_PEAK_DB, _FAINT_DB = 20.0, -60.0  # a still sound that is louder may be a held note
_MARGIN_STEPS = 30  # so much of a pause stays with the speech beside it
_SCRAP_STEPS = 15
_NOTHING_DB, _SILENCE_SECONDS = -120.0, 0.25
Span = tuple[int, int]


def find_pauses(samples: Samples, rate: int) -> list[Span]:
    """The stretches that a model need not hear. One may be empty, and is then a place to cut."""
    step = max(1, round(_STEP_SECONDS * rate))
    if len(samples) < (_STILL_STEPS + _SMOOTHED_STEPS) * step:
        return []
    power = _power(samples[: len(samples) // step * step].reshape(-1, step))
    padded = np.pad(power, _SMOOTHED_STEPS // 2, "edge")
    levels = _decibels(sliding_window_view(padded, _SMOOTHED_STEPS).mean(axis=1))
    is_loud = levels > max(levels.max() - _BELOW_THE_PEAK_DB, _FAINT_DB)
    is_empty = _decibels(power) <= _NOTHING_DB
    is_still = _still(levels, is_loud) | _at_least(is_empty, _SCRAP_STEPS)
    is_still |= ~_at_least(~is_still, _SCRAP_STEPS) & ~is_loud & is_still.any()
    near_speech = np.convolve(is_loud, np.ones(2 * _MARGIN_STEPS + 1), "full")
    is_spare = (near_speech[_MARGIN_STEPS:-_MARGIN_STEPS] == 0) | is_empty
    pauses = []
    for first, end in _runs(is_still):
        if end - first >= _PAUSE_STEPS or is_empty[first:end].sum() >= _SCRAP_STEPS:
            spare = first + np.flatnonzero(is_spare[first:end])
            first, end = (spare[0], spare[-1] + 1) if len(spare) else [(first + end) // 2] * 2
            pauses.append(
                (int(first) * step, len(samples) if end == len(levels) else int(end) * step)
            )
    return pauses


def has_digital_silence(samples: Samples, rate: int) -> bool:
    """Enough to upset the normalisation of its features."""
    changes = np.flatnonzero(np.diff(samples))
    return bool(np.diff(changes, prepend=-1, append=len(samples)).max() > _SILENCE_SECONDS * rate)


def quietest(samples: Samples, width: int) -> int:
    """The middle of the stretch of `width` samples that varies least."""
    width = max(1, min(width, len(samples) // 2))
    energy = np.cumsum(np.square(np.diff(samples, prepend=samples[0])), dtype=np.float64)
    return int((energy[width:] - energy[:-width]).argmin()) + width // 2 if len(samples) > 1 else 0


def _power(frames: Samples) -> NDArray[np.float64]:
    """Of the slopes, in which hum and rumble count for little."""
    return np.square(np.diff(frames, prepend=frames[:, :1])).mean(axis=1, dtype=np.float64)


def _decibels(power: NDArray[np.float64]) -> NDArray[np.float64]:
    return 10 * np.log10(power.clip(min=1e-15))


def _still(levels: NDArray[np.float64], is_loud: NDArray[np.bool_]) -> NDArray[np.bool_]:
    is_even = np.ptp(sliding_window_view(levels, _STILL_STEPS), axis=1) < _STILL_DB
    begins = is_even & ~sliding_window_view(is_loud, _STILL_STEPS).any(axis=1)
    return np.convolve(begins, np.ones(_STILL_STEPS), "full") > 0


def _at_least(marks: NDArray[np.bool_], length: int) -> NDArray[np.bool_]:
    """Without the runs that are shorter."""
    kept = np.zeros_like(marks)
    for first, end in _runs(marks):
        kept[first:end] = end - first >= length
    return kept


def _runs(marks: NDArray[np.bool_]) -> list[list[int]]:
    return np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2).tolist()
