"""Finding the pauses in audio, by its level alone.

A pause is digital silence, or a stretch that is both steady and faint. Either test alone would
take something else for one: a held note, or a speaker who is far from the microphone.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from asr_core.audio import Samples

_STEP_SECONDS = 0.01  # levels are known for each step, and the counts below are of steps
_SMOOTHED = 5
_STEADY, _STEADY_DB = 40, 8.0  # even faint speech varies by more than this in such a time
_BELOW_THE_PEAK_DB, _FAINT_DB = 20.0, -60.0  # either makes a sound faint
_SPEECH_DB = 20.0  # between two pauses, what is so near the loudest is speech
_LEAST_GAP = 70  # from speech to speech. A cut within a sentence costs words.
_MARGIN = 25  # so much stays on each side of speech,
_FOREIGN_DB = 6.0  # but not of a pause that is so much louder than its own background
_SCRAP = 15  # no word is shorter, and shorter digital silence is left alone
_Levels = NDArray[np.float64]
_Marks = NDArray[np.bool_]
Span = tuple[int, int]


def find_pauses(samples: Samples, rate: int, *, avoids_silence: bool) -> list[Span]:
    """The stretches that a model need not hear. One may be empty, and is then a place to cut.

    With `avoids_silence`, digital silence is one even where the gap in the speech is short.
    """
    step = max(1, round(_STEP_SECONDS * rate))
    silences = digital_silences(samples, _SCRAP * step)
    if len(samples) < (_STEADY + _SMOOTHED) * step:
        return silences if avoids_silence else []
    power = _power(samples[: len(samples) // step * step].reshape(-1, step))
    padded = np.pad(power, _SMOOTHED // 2, "edge")
    levels = _decibels(sliding_window_view(padded, _SMOOTHED).mean(axis=1))
    runs, pauses = _still_runs(levels, [(a // step, -(-b // step)) for a, b in silences]), []
    edges = [0, *(edge for run in runs for edge in run), len(levels)]
    for n, (first, end) in enumerate(runs):
        sides = levels[edges[2 * n] : first][::-1], levels[end : edges[2 * n + 3]]
        within = [each for each in silences if first * step <= each[0] < end * step]
        is_long = end - first + sum(map(_quiet_steps, sides)) >= _LEAST_GAP
        if not (is_long or (within and avoids_silence)):
            continue
        own = _decibels(power[first:end])
        begins = step * (first + _needed(sides[0], own))
        ends = len(samples) if end == len(levels) else step * (end - _needed(sides[1], own[::-1]))
        if within:  # to the sample, as an editor has put it between whole recordings
            begins = within[0][0] if begins + _SMOOTHED * step > within[0][0] else begins
            ends = within[-1][1] if ends - _SMOOTHED * step < within[-1][1] else ends
        pauses.append((begins, ends) if begins <= ends else ((begins + ends) // 2,) * 2)
    return pauses


def digital_silences(samples: Samples, least: float) -> list[Span]:
    """Where so many samples or more are all the same."""
    changes = np.flatnonzero(np.diff(samples, prepend=np.nan, append=np.nan))
    long = np.flatnonzero(np.diff(changes) >= least)
    return [(int(changes[n]), int(changes[n + 1])) for n in long]


def quietest(samples: Samples, width: int) -> int:
    """The middle of the stretch of `width` samples that varies least."""
    width = max(1, min(width, len(samples) // 2))
    energy = np.cumsum(np.square(np.diff(samples, prepend=samples[0])), dtype=np.float64)
    return int((energy[width:] - energy[:-width]).argmin()) + width // 2 if len(samples) > 1 else 0


def _power(steps: Samples) -> _Levels:
    """Of the slopes, in which hum and rumble count for little."""
    return np.square(np.diff(steps, prepend=steps[:, :1])).mean(axis=1, dtype=np.float64)


def _decibels(power: _Levels) -> _Levels:
    return 10 * np.log10(power.clip(min=1e-15))


def _still_runs(levels: _Levels, silences: list[Span]) -> list[list[int]]:
    """The steps that are silent, or steady and faint, with any faint scraps between them."""
    is_faint = levels < max(levels.max() - _BELOW_THE_PEAK_DB, _FAINT_DB)
    is_even = np.ptp(sliding_window_view(levels, _STEADY), axis=1) < _STEADY_DB
    begins = is_even & sliding_window_view(is_faint, _STEADY).all(axis=1)
    is_still = np.convolve(begins, np.ones(_STEADY), "full") > 0
    for first, end in silences:
        is_still[first:end] = True
    for first, end in _runs(~is_still):
        is_still[first:end] = end - first < _SCRAP and is_faint[first:end].all()
    return _runs(is_still)


def _quiet_steps(side: _Levels) -> int:
    """Between a pause and the speech on one side. The levels lead away from the pause."""
    return min(_MARGIN, int(np.argmax(side > side.max() - _SPEECH_DB))) if len(side) else _MARGIN


def _needed(side: _Levels, pause: _Levels) -> int:
    """The steps of a pause that stay with the speech on one side. Both lead away from the edge."""
    if not len(side):
        return 0
    is_foreign = pause > side[: 2 * _SMOOTHED].min() + _FOREIGN_DB
    return min(_MARGIN - _quiet_steps(side), int(np.append(is_foreign, True).argmax()))


def _runs(marks: _Marks) -> list[list[int]]:
    return np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2).tolist()
