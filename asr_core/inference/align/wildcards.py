"""Giving numbers, and whatever else the model cannot spell, the speech that stands in their place.

The search lets such a wildcard match any speech, and so at the edge of a line has no reason to
give it more than one frame. Here it gets what the spelt words around it have left unclaimed.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from asr_core.decoding.band import Integers
from asr_core.decoding.forced import Floats
from asr_core.inference.align.spelling import EncodedLine
from asr_core.inference.align.timeline import Timeline
from asr_core.tokenizer import UNKNOWN

# A wildcard lasts so long at most. A digit may be a word, or two as in "five hundred".
_SECONDS_PER_WORD = 0.6
_SECONDS_PER_CHARACTER = 0.7


class _WildcardRun(NamedTuple):
    """A run of consecutive wildcards within one line."""

    line: int
    tokens: list[int]  # their indices in that line
    seconds: float


class _Anchor(NamedTuple):
    """The nearest token that has been recognised, on one side of some runs."""

    line: int | None  # None at either end of the recording
    frame: int  # its edge that faces them


def widen_wildcards(
    encoded_lines: Sequence[EncodedLine],
    frames: Sequence[Integers],
    timeline: Timeline,
    speech: Integers,
    silent_tokens: Sequence[int],
) -> None:
    """Widen each wildcard over the speech that it stands for.

    Args:
        encoded_lines: The lines.
        frames: Each line's part of `Path.frames`, which is changed in place. A line that is all
            wildcards gets its frames here.
        timeline: The times of the frames.
        speech: The indices of the frames that hold speech.
        silent_tokens: The tokens that make no sound.
    """
    left = _Anchor(None, 0)
    waiting: list[tuple[int, int]] = []

    def assign_waiting(right: _Anchor) -> None:
        free = speech[slice(*speech.searchsorted([left.frame, right.frame]))]
        runs = [
            _make_run(line, [index for _, index in group], encoded_lines[line])
            for line, group in groupby(waiting, key=lambda wildcard: wildcard[0])
        ]
        for run, share in _divide_frames(runs, free, left, right, timeline):
            parts = np.array_split(share, len(run.tokens))
            for index, part in zip(run.tokens, parts, strict=True):
                assigned = part if len(part) else share[-1:]
                frames[run.line][index] = assigned[0], assigned[-1] + 1

    for line, encoded in enumerate(encoded_lines):
        for index, token in enumerate(encoded.tokens):
            first, end = frames[line][index].tolist()
            if token == UNKNOWN and (first >= 0 or not encoded.has_known_word):
                waiting.append((line, index))
            elif first >= 0 and token not in silent_tokens:
                if waiting:
                    assign_waiting(_Anchor(line, first))
                    waiting.clear()
                left = _Anchor(line, end)
    if waiting:
        assign_waiting(_Anchor(None, len(timeline.starts)))


def _make_run(line: int, indices: list[int], encoded: EncodedLine) -> _WildcardRun:
    words = [word for word in encoded.words if word.first <= indices[-1] and indices[0] < word.end]
    characters = sum(len(word.text) for word in words)
    seconds = _SECONDS_PER_WORD * len(words) + _SECONDS_PER_CHARACTER * characters
    return _WildcardRun(line, indices, seconds)


def _divide_frames(
    runs: list[_WildcardRun], free: Integers, left: _Anchor, right: _Anchor, timeline: Timeline
) -> list[tuple[_WildcardRun, Integers]]:
    """Divide the `free` frames of speech among the runs. Frames or runs may be left over."""
    if not len(free):
        return []
    times = timeline.starts[free]
    ends_a_line = runs[0].line == left.line
    begins_a_line = runs[-1].line == right.line
    opening = timeline.starts[left.frame] if ends_a_line else times[0]
    closing = timeline.starts[right.frame] if begins_a_line else times[-1]
    if len(free) >= len(runs):
        # The longest silences part the lines.
        silences = np.diff(times)
        cuts = np.sort(np.argsort(-silences, kind="stable")[: len(runs) - 1])
        seconds = closing - opening - silences[cuts].sum()
        is_within_a_line = ends_a_line and left.line == right.line
        if is_within_a_line or seconds <= sum(run.seconds for run in runs):
            return list(zip(runs, np.split(free, cuts + 1), strict=True))
    # There is other speech as well, so only the runs that touch their line can be placed.
    shares = []
    if ends_a_line:
        count = _count_within(times - opening, runs[0].seconds)
        shares.append((runs[0], free[:count]))
        free = free[count:]
    if begins_a_line:
        count = _count_within(closing - timeline.starts[free[::-1]], runs[-1].seconds)
        shares.append((runs[-1], free[len(free) - count :]))
    return [(run, share) for run, share in shares if len(share)]


def _count_within(distances: Floats, seconds: float) -> int:
    """Count the frames up to the longest silence that begins within `seconds`."""
    silences = np.diff(distances, append=np.inf)[distances <= seconds]
    return 1 + int(silences.argmax()) if len(silences) else 0
