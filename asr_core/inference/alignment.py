"""Finding the lines of a text in a long recording."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from asr_core.decoding.forced import LONGEST_LOOSE_LINE, MOST_COST, Floats, Looseness, Path, force
from asr_core.errors import Refused
from asr_core.inference.script import Script
from asr_core.inference.timeline import Timeline
from asr_core.inference.words import Word, drawn_out, rounded, timed
from asr_core.tokenizer import BLANK

_MARGIN_SECONDS = 0.4
_STRETCH_SECONDS = 1.2


class Line(NamedTuple):
    """The times are None, and the confidence is 0, if it has not been spoken."""

    start: float | None  # in seconds
    end: float | None
    confidence: float
    text: str  # as it was given
    words: list[Word]  # as the model's transcripts have them


def align(timeline: Timeline | None, lines: Sequence[str], scripts: Sequence[Script]) -> list[Line]:
    found = [Line(None, None, 0.0, line, []) for line in lines]
    spelt = {number: script for number, script in enumerate(scripts) if script.is_spelt}
    if timeline is None or not spelt:
        return found
    parts = [part for script in spelt.values() for part in _parts(script)]
    path = force(timeline.scores, parts, Looseness(pauses=timeline.pauses))
    if path is None:
        raise Refused("The model's output is not finite. Take another checkpoint.")
    is_speech = timeline.scores.tokens[:, 0] != BLANK
    is_speech[path.frames[path.frames[:, 0] >= 0, 0]] = True
    is_speech[path.frames[path.frames[:, 0] >= 0, 1] - 1] = True
    speech = np.flatnonzero(is_speech)
    ends = accumulate(len(script.tokens) for script in spelt.values())
    for (number, script), last in zip(spelt.items(), ends, strict=True):
        own = path._replace(frames=path.frames[last - len(script.tokens) : last])
        if words := timed(script.words, own, timeline.starts, timeline.ends):
            frames = own.frames[own.frames[:, 0] >= 0]
            first, end = int(frames[0, 0]), int(frames[-1, 1])
            start, stop = _with_margins(timeline, speech, first, end)
            is_whole = len(frames) == len(own.frames)
            cost = worst_stretch(path, timeline, first, end)[1] if is_whole else MOST_COST
            confidence = max(1e-4, round(float(np.exp(-cost)), 4))
            found[number] = Line(start, stop, confidence, lines[number], drawn_out(words, stop))
    return found


def worst_stretch(path: Path, timeline: Timeline, first: int, end: int) -> tuple[slice, float]:
    """Of those frames, and its mean cost. One wrong word then shows, however long the line is."""
    step = timeline.ends[first] - timeline.starts[first]
    width = min(end - first, max(1, round(_STRETCH_SECONDS / step)))
    means: Floats = np.convolve(path.costs[first:end], np.ones(width) / width, "valid")
    worst = np.flatnonzero(means >= means.max() - 1e-9)
    start = first + int(worst[len(worst) // 2])
    return slice(start, start + width), float(means.max())


def _parts(script: Script) -> Iterator[list[int]]:
    """A long line is searched in parts, each of which may be passed over."""
    count = -(-len(script.tokens) // (LONGEST_LOOSE_LINE * 2 // 3))
    starts, first = np.array([word.first for word in script.words]), 0
    for number in range(1, count):
        even = number * len(script.tokens) // count
        nearest = int(starts[abs(starts - even).argmin()])
        cut = nearest if abs(nearest - even) < LONGEST_LOOSE_LINE // 6 else even
        yield script.tokens[first:cut]
        first = cut
    yield script.tokens[first:]


def _with_margins(
    timeline: Timeline, speech: np.ndarray, first: int, end: int
) -> tuple[float, float]:
    """They reach halfway to other speech at most, and not into a pause that was not heard."""
    start, stop = timeline.starts[first], timeline.ends[end - 1]
    earliest = max(start - _MARGIN_SECONDS, timeline.bounds[first, 0])
    latest = min(stop + _MARGIN_SECONDS, timeline.bounds[end - 1, 1])
    if before := speech.searchsorted(first):
        earliest = max(earliest, (timeline.ends[speech[before - 1]] + start) / 2)
    if (after := speech.searchsorted(end)) < len(speech):
        latest = min(latest, (stop + timeline.starts[speech[after]]) / 2)
    return rounded(earliest, latest)
