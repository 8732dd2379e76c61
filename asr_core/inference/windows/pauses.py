"""Finding the places at which to cut audio.

A pause is digital silence, or a stretch that is steady and either faint or as quiet as the
background. A level cannot tell whether anybody speaks, so the model still hears the pauses.
Counts are of the steps of `Levels`.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asr_core.audio import Samples
from asr_core.inference.windows.levels import (
    SMOOTHED_STEPS,
    Decibels,
    Levels,
    Marks,
    Span,
    digital_silences,
    quietest,
    runs,
)
from asr_core.inference.windows.speaker_changes import Change, changes_of_level, changes_of_timbre

_STEADY = 40
_STEADY_DB = 8.0  # even faint speech varies by more than this in so many steps
_BELOW_THE_PEAK_DB = 20.0  # a sound is faint if it is so far below the loudest,
_BACKGROUND_PERCENTILE = 5  # or is within `_STEADY_DB` of this level
_SPEECH_DB = 20.0  # between two pauses, what is so near the loudest is speech
_LEAST_GAP = 70  # from speech to speech. A cut within a sentence costs words.
_LONG_GAP = 250
_SHORTEST_UTTERANCE = 100
_MARGIN = 25  # so much stays on each side of speech,
_FOREIGN_DB = 6.0  # but not of a pause that is so much louder than its own background
_SCRAP = 15  # no word is shorter, and shorter digital silence is left alone


class Pause(NamedTuple):
    """A stretch between speech, in samples. One that is empty is a mere place to cut."""

    start: int
    end: int
    may_be_bridged: bool = False  # whether it is brief, and seems to have one voice on both sides


def find_pauses(
    samples: Samples, rate: int, levels: Levels, *, avoids_silence: bool, bridges: bool
) -> list[Pause]:
    """Find the pauses, and the places at which a much louder or quieter voice takes over.

    Args:
        avoids_silence: Digital silence is a pause even where the gap in the speech is short.
        bridges: The caller cuts only where it must, so a voice of another timbre counts as well.
    """
    silences = digital_silences(samples, _SCRAP * levels.step)
    if len(levels.raw) < _STEADY + SMOOTHED_STEPS:
        return [Pause(*silence) for silence in silences if avoids_silence]
    is_still = _still_steps(levels, silences)
    pauses = _between_speech(levels, is_still, silences, len(samples), avoids_silence)
    changes = list(changes_of_level(levels, is_still))
    if bridges:
        changes += list(changes_of_timbre(samples, rate, levels, changes))
    # Where every pause is a cut, a second one close by would only leave a scrap between them.
    reach = _SCRAP if bridges else _SHORTEST_UTTERANCE
    for change in changes:
        pauses = _with_a_cut(pauses, change, samples, levels.step, reach)
    return pauses


def _still_steps(levels: Levels, silences: list[Span]) -> Marks:
    """Mark the steps that are silent, or steady and faint, and any faint scraps between them."""
    level = levels.smoothed
    background = np.percentile(level, _BACKGROUND_PERCENTILE)
    is_faint = level < max(level.max() - _BELOW_THE_PEAK_DB, background + _STEADY_DB)
    is_even = np.ptp(sliding_window_view(level, _STEADY), axis=1) < _STEADY_DB
    begins = is_even & sliding_window_view(is_faint, _STEADY).all(axis=1)
    is_still = np.convolve(begins, np.ones(_STEADY), "full") > 0
    for first, end in silences:
        is_still[first // levels.step : -(-end // levels.step)] = True
    for first, end in runs(~is_still):
        is_still[first:end] = end - first < _SCRAP and is_faint[first:end].all()
    return is_still


def _between_speech(
    levels: Levels, is_still: Marks, silences: list[Span], length: int, avoids_silence: bool
) -> list[Pause]:
    """Make a pause of each still run that is long enough, less the margins of the speech."""
    step = levels.step
    still_runs = runs(is_still)
    edges = [0, *(edge for run in still_runs for edge in run), len(is_still)]
    pauses = []
    for number, (first, end) in enumerate(still_runs):
        before = levels.smoothed[edges[2 * number] : first][::-1]
        after = levels.smoothed[end : edges[2 * number + 3]]
        within = [each for each in silences if first * step <= each[0] < end * step]
        gap = end - first + _quiet_steps(before) + _quiet_steps(after)
        if gap < _LEAST_GAP and not (within and avoids_silence):
            continue
        own = levels.raw[first:end]
        begins = step * (first + _needed(before, own))
        ends = step * (end - _needed(after, own[::-1])) if len(after) else length
        if within:  # to the sample, as an editor has put it between whole recordings
            begins = within[0][0] if begins + SMOOTHED_STEPS * step > within[0][0] else begins
            ends = within[-1][1] if ends - SMOOTHED_STEPS * step < within[-1][1] else ends
        if begins > ends:
            begins = ends = (begins + ends) // 2
        is_between_speech = len(before) > 0 and len(after) > 0
        pauses.append(Pause(begins, ends, is_between_speech and gap < _LONG_GAP and not within))
    return pauses


def _quiet_steps(side: Decibels) -> int:
    """Count the steps between a pause and the speech on one side. `side` leads away from it."""
    return min(_MARGIN, int(np.argmax(side > side.max() - _SPEECH_DB))) if len(side) else _MARGIN


def _needed(side: Decibels, pause: Decibels) -> int:
    """Count the steps of a pause that stay with one side's speech. Both lead away from the edge."""
    if not len(side):
        return 0
    is_foreign = pause > side[: 2 * SMOOTHED_STEPS].min() + _FOREIGN_DB
    return min(_MARGIN - _quiet_steps(side), int(np.append(is_foreign, True).argmax()))


def _with_a_cut(
    pauses: list[Pause], change: Change, samples: Samples, step: int, reach: int
) -> list[Pause]:
    """Return the pauses with one within `reach` steps of the change, which may not be bridged."""
    first = change.first * step
    end = change.end * step
    for number, pause in enumerate(pauses):
        if pause.start - reach * step <= end and first <= pause.end + reach * step:
            return [*pauses[:number], pause._replace(may_be_bridged=False), *pauses[number + 1 :]]
    if change.needs_a_pause:
        return pauses
    cut = first + quietest(samples[first:end], 2 * SMOOTHED_STEPS * step)
    return sorted([*pauses, Pause(cut, cut)])
