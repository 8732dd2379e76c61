"""Finding the pauses at which to cut audio, by its energy.

A pause is digital silence, or a stretch that is steady and either faint or as quiet as the
background. A level cannot tell whether anybody speaks, so the model is still run on the pauses. A
step is one of `Levels`, and lasts 10 ms.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asr_core.audio import Samples
from asr_core.inference.windows.levels import (
    SMOOTHED_STEPS,
    Decibels,
    Levels,
    Mask,
    Span,
    find_digital_silences,
    find_quietest,
    find_runs,
)
from asr_core.inference.windows.speaker_changes import (
    Change,
    find_level_changes,
    find_timbre_changes,
)

_STEADY_STEPS = 40
_STEADY_DB = 8.0  # Even faint speech varies by more than this in `_STEADY_STEPS`.
# A sound is faint if it is so far below the peak, or within `_STEADY_DB` of this percentile.
_FAINT_DB = 20.0
_BACKGROUND_PERCENTILE = 5
_SPEECH_DB = 20.0  # Between two pauses, what is so near the peak is speech.
_MIN_GAP_STEPS = 70  # A shorter gap may be within a sentence, where a cut costs words.
_LONG_GAP_STEPS = 250  # A gap of this length is never bridged.
_MIN_UTTERANCE_STEPS = 100
# A margin of the pause stays on each side of speech, unless it is so much louder than the
# background of that speech.
_MARGIN_STEPS = 25
_LOUD_MARGIN_DB = 6.0
_MIN_WORD_STEPS = 15  # No word is shorter, and shorter digital silence is left alone.


class Pause(NamedTuple):
    """A stretch between speech, in samples. An empty one only marks a place to cut."""

    start: int
    end: int
    may_be_bridged: bool = False  # whether it is brief, and seems to have one voice on both sides


def find_pauses(
    samples: Samples, rate: int, levels: Levels, *, avoids_silence: bool, bridges: bool
) -> list[Pause]:
    """Find the pauses, and the places at which a much louder or quieter voice takes over.

    Args:
        samples: The mono audio.
        rate: Its sampling rate in Hz.
        levels: Its levels.
        avoids_silence: Whether digital silence is a pause even where the gap in the speech is
            short.
        bridges: Whether the caller cuts only where it must. A change of timbre then counts as well.
    """
    silences = find_digital_silences(samples, _MIN_WORD_STEPS * levels.step)
    if len(levels.raw) < _STEADY_STEPS + SMOOTHED_STEPS:
        return [Pause(*silence) for silence in silences if avoids_silence]
    is_still = _mark_still_steps(levels, silences)
    pauses = _make_pauses(levels, is_still, silences, len(samples), avoids_silence)
    changes = list(find_level_changes(levels, is_still))
    if bridges:
        changes += list(find_timbre_changes(samples, rate, levels, changes))
    # Where every pause is a cut, a second one close by would leave only a fragment between them.
    reach = _MIN_WORD_STEPS if bridges else _MIN_UTTERANCE_STEPS
    for change in changes:
        pauses = _add_cut(pauses, change, samples, levels.step, reach)
    return pauses


def _mark_still_steps(levels: Levels, silences: list[Span]) -> Mask:
    """Mark the steps that are silent, or steady and faint, and any faint blips between them."""
    level = levels.smoothed
    background = np.percentile(level, _BACKGROUND_PERCENTILE)
    is_faint = level < max(level.max() - _FAINT_DB, background + _STEADY_DB)
    is_steady = np.ptp(sliding_window_view(level, _STEADY_STEPS), axis=1) < _STEADY_DB
    starts_still_run = is_steady & sliding_window_view(is_faint, _STEADY_STEPS).all(axis=1)
    is_still = np.convolve(starts_still_run, np.ones(_STEADY_STEPS), "full") > 0
    for first, end in silences:
        is_still[first // levels.step : -(-end // levels.step)] = True
    for first, end in find_runs(~is_still):
        is_still[first:end] = end - first < _MIN_WORD_STEPS and is_faint[first:end].all()
    return is_still


def _make_pauses(
    levels: Levels, is_still: Mask, silences: list[Span], length: int, avoids_silence: bool
) -> list[Pause]:
    """Make a pause of each still run that is long enough, less the margins of the speech."""
    step = levels.step
    still_runs = find_runs(is_still)
    edges = [0, *(edge for run in still_runs for edge in run), len(is_still)]
    pauses = []
    for number, (first, end) in enumerate(still_runs):
        before = levels.smoothed[edges[2 * number] : first][::-1]
        after = levels.smoothed[end : edges[2 * number + 3]]
        inner_silences = [each for each in silences if first * step <= each[0] < end * step]
        gap = end - first + _count_quiet_steps(before) + _count_quiet_steps(after)
        if gap < _MIN_GAP_STEPS and not (inner_silences and avoids_silence):
            continue
        pause_levels = levels.raw[first:end]
        pause_start = step * (first + _count_margin_steps(before, pause_levels))
        pause_end = (
            step * (end - _count_margin_steps(after, pause_levels[::-1])) if len(after) else length
        )
        if inner_silences:
            # An editor has put this silence between recordings, so its edges are exact.
            if pause_start + SMOOTHED_STEPS * step > inner_silences[0][0]:
                pause_start = inner_silences[0][0]
            if pause_end - SMOOTHED_STEPS * step < inner_silences[-1][1]:
                pause_end = inner_silences[-1][1]
        if pause_start > pause_end:
            pause_start = pause_end = (pause_start + pause_end) // 2
        is_between_speech = len(before) > 0 and len(after) > 0
        pauses.append(
            Pause(
                pause_start,
                pause_end,
                is_between_speech and gap < _LONG_GAP_STEPS and not inner_silences,
            )
        )
    return pauses


def _count_quiet_steps(side: Decibels) -> int:
    """Count the steps between a pause and the speech on one side. `side` leads away from it."""
    return (
        min(_MARGIN_STEPS, int(np.argmax(side > side.max() - _SPEECH_DB)))
        if len(side)
        else _MARGIN_STEPS
    )


def _count_margin_steps(side: Decibels, pause: Decibels) -> int:
    """Count the steps of a pause that stay with one side's speech. Both lead away from the edge."""
    if not len(side):
        return 0
    is_too_loud = pause > side[: 2 * SMOOTHED_STEPS].min() + _LOUD_MARGIN_DB
    return min(_MARGIN_STEPS - _count_quiet_steps(side), int(np.append(is_too_loud, True).argmax()))


def _add_cut(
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
    cut = first + find_quietest(samples[first:end], 2 * SMOOTHED_STEPS * step)
    return sorted([*pauses, Pause(cut, cut)])
