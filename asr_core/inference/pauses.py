"""Finding the places at which to cut audio, by its level alone.

A pause is digital silence, or a stretch that is steady and either faint or as quiet as the
background. A level cannot tell whether anybody speaks, so the model still hears the pauses.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.signal import butter, sosfilt

from asr_core.audio import Samples

_STEP_SECONDS = 0.01  # levels are known for each step, and the counts below are of steps
_VOICE_HZ = 200.0, 2000.0  # here a voice stands out most from hum and hiss
_SMOOTHED = 5
_STEADY = 40
_STEADY_DB = 8.0  # even faint speech varies by more than this in so many steps
_BELOW_THE_PEAK_DB = 20.0  # a sound is faint if it is so far below the loudest,
_BACKGROUND_PERCENTILE = 5  # or is within `_STEADY_DB` of this level
_SPEECH_DB = 20.0  # between two pauses, what is so near the loudest is speech
_LEAST_GAP = 70  # from speech to speech. A cut within a sentence costs words.
_LONG_PAUSE = 250
_MARGIN = 25  # so much stays on each side of speech,
_FOREIGN_DB = 6.0  # but not of a pause that is so much louder than its own background
_SCRAP = 15  # no word is shorter, and shorter digital silence is left alone
# A voice's level is this percentile of so many steps, which a knock does not reach.
_VOICE_PERCENTILE = 85
_VOICE = 150
_OTHER_VOICE_DB = 10.0  # a change by so much needs a cut, if there is a pause
_NEAR_A_PAUSE = 35
_LEAP_DB = 15.0  # and by so much if there is none, since a cut by mistake then costs more
_Levels = NDArray[np.float64]
_Marks = NDArray[np.bool_]
Span = tuple[int, int]


class Pause(NamedTuple):
    """A stretch between speech, in samples. One that is empty is a mere place to cut."""

    start: int
    end: int
    may_be_bridged: bool = False  # whether it is brief, and the voice is as loud on both sides


def find_pauses(samples: Samples, rate: int, *, avoids_silence: bool) -> list[Pause]:
    """Find the pauses, and the places at which a much louder or quieter voice takes over.

    With `avoids_silence`, digital silence is a pause even where the gap in the speech is short.
    """
    step = _samples_in_a_step(rate)
    silences = digital_silences(samples, _SCRAP * step)
    if len(samples) < (_STEADY + _SMOOTHED) * step:
        return [Pause(*silence) for silence in silences if avoids_silence]
    power = _voice_power(samples, rate)
    levels = _smoothed_levels(power)
    is_still = _still_steps(levels, [(a // step, -(-b // step)) for a, b in silences])
    runs = _runs(is_still)
    edges = [0, *(edge for run in runs for edge in run), len(levels)]
    pauses = []
    for number, (first, end) in enumerate(runs):
        before = levels[edges[2 * number] : first][::-1]
        after = levels[end : edges[2 * number + 3]]
        within = [each for each in silences if first * step <= each[0] < end * step]
        gap = end - first + _quiet_steps(before) + _quiet_steps(after)
        if gap < _LEAST_GAP and not (within and avoids_silence):
            continue
        own = _decibels(power[first:end])
        begins = step * (first + _needed(before, own))
        ends = len(samples) if end == len(levels) else step * (end - _needed(after, own[::-1]))
        if within:  # to the sample, as an editor has put it between whole recordings
            begins = within[0][0] if begins + _SMOOTHED * step > within[0][0] else begins
            ends = within[-1][1] if ends - _SMOOTHED * step < within[-1][1] else ends
        if begins > ends:
            begins = ends = (begins + ends) // 2
        is_between_speech = first > 0 and end < len(levels)
        pauses.append(Pause(begins, ends, is_between_speech and gap < _LONG_PAUSE and not within))
    for edge, rise in _changes_of_voice(levels, is_still):
        pauses = _cut_between_voices(pauses, samples, step, edge * step, rise)
    return pauses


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


def voice_levels(samples: Samples, rate: int) -> _Levels:
    """Return the level of each step within the band of a voice, in decibels."""
    return _smoothed_levels(_voice_power(samples, rate))


def _smoothed_levels(power: _Levels) -> _Levels:
    padded = np.pad(power, _SMOOTHED // 2, "edge")
    return _decibels(sliding_window_view(padded, _SMOOTHED).mean(axis=1))


def _samples_in_a_step(rate: int) -> int:
    return max(1, round(_STEP_SECONDS * rate))


def _voice_power(samples: Samples, rate: int) -> _Levels:
    step = min(len(samples), _samples_in_a_step(rate))
    band = np.minimum(_VOICE_HZ, (0.2 * rate, 0.45 * rate))
    voice = sosfilt(butter(2, band, "bandpass", fs=rate, output="sos"), samples - samples[0])
    return np.square(voice[: len(voice) // step * step]).reshape(-1, step).mean(axis=1)


def _decibels(power: _Levels) -> _Levels:
    return 10 * np.log10(power.clip(min=1e-15))


def _still_steps(levels: _Levels, silences: list[Span]) -> _Marks:
    """Mark the steps that are silent, or steady and faint, and any faint scraps between them."""
    background = np.percentile(levels, _BACKGROUND_PERCENTILE)
    is_faint = levels < max(levels.max() - _BELOW_THE_PEAK_DB, background + _STEADY_DB)
    is_even = np.ptp(sliding_window_view(levels, _STEADY), axis=1) < _STEADY_DB
    begins = is_even & sliding_window_view(is_faint, _STEADY).all(axis=1)
    is_still = np.convolve(begins, np.ones(_STEADY), "full") > 0
    for first, end in silences:
        is_still[first:end] = True
    for first, end in _runs(~is_still):
        is_still[first:end] = end - first < _SCRAP and is_faint[first:end].all()
    return is_still


def _quiet_steps(side: _Levels) -> int:
    """Count the steps between a pause and the speech on one side. `side` leads away from it."""
    return min(_MARGIN, int(np.argmax(side > side.max() - _SPEECH_DB))) if len(side) else _MARGIN


def _needed(side: _Levels, pause: _Levels) -> int:
    """Count the steps of a pause that stay with one side's speech. Both lead away from the edge."""
    if not len(side):
        return 0
    is_foreign = pause > side[: 2 * _SMOOTHED].min() + _FOREIGN_DB
    return min(_MARGIN - _quiet_steps(side), int(np.append(is_foreign, True).argmax()))


def _changes_of_voice(levels: _Levels, is_still: _Marks) -> Iterator[tuple[int, float]]:
    """Yield each step at which a louder or quieter voice takes over, and the rise in decibels."""
    steps = np.flatnonzero(~is_still)
    if len(steps) <= 2 * _VOICE:
        return
    sounds = levels[steps]
    voices = np.percentile(sliding_window_view(sounds, _VOICE), _VOICE_PERCENTILE, axis=1)
    rises = voices[_VOICE:] - voices[:-_VOICE]
    while abs(rises).max() >= _OTHER_VOICE_DB:
        place = int(abs(rises).argmax())
        middle = (voices[place] + voices[place + _VOICE]) / 2
        is_loud = sounds[place : place + 2 * _VOICE] > middle
        # The edge has the most loud steps on one side, and the fewest on the other.
        balance = np.cumsum(np.sign(rises[place]) * (is_loud - 0.1))
        yield int(steps[place + balance.argmin()]), float(rises[place])
        rises[max(0, place - _VOICE) : place + _VOICE] = 0


def _cut_between_voices(
    pauses: list[Pause], samples: Samples, step: int, edge: int, rise: float
) -> list[Pause]:
    """Return the pauses with a cut near the sample `edge`, where the level rises by so much.

    A model hears a quiet voice badly in a window that a loud one fills.
    """
    near = _NEAR_A_PAUSE * step
    for number, pause in enumerate(pauses):
        if pause.start - near <= edge <= pause.end + near:
            return [*pauses[:number], pause._replace(may_be_bridged=False), *pauses[number + 1 :]]
    if abs(rise) < _LEAP_DB:
        return pauses
    # The cut is on the quiet side, so that the loud voice's last or first sound is whole.
    first = max(0, edge - _MARGIN * step) if rise > 0 else edge
    cut = first + quietest(samples[first : first + _MARGIN * step], _SMOOTHED * step)
    return sorted([*pauses, Pause(cut, cut)])


def _runs(marks: _Marks) -> list[list[int]]:
    return np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2).tolist()
