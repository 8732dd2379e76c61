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
from asr_core.inference.align.spelling import Script
from asr_core.inference.align.timeline import Timeline
from asr_core.tokenizer import UNKNOWN

# A wildcard lasts so long at most. A digit may be a word, or two as in "five hundred".
_SECONDS_FOR_EACH_WORD = 0.6
_SECONDS_FOR_EACH_SIGN = 0.7


class _Claim(NamedTuple):
    """The wildcards of one line that follow each other."""

    line: int
    tokens: list[int]  # their places in that line
    seconds: float


class _Anchor(NamedTuple):
    """The nearest token that has been recognised, on one side of some claims."""

    line: int | None  # None at either end of the recording
    frame: int  # its edge that faces them


def cover(
    scripts: Sequence[Script],
    frames: Sequence[Integers],
    timeline: Timeline,
    speech: Integers,
    silent_tokens: Sequence[int],
) -> None:
    """Widen the wildcards' entries in `frames`, which has each line's part of `Path.frames`.

    A line that is all wildcards gets its frames here. `speech` lists the frames that hold some.
    """
    left = _Anchor(None, 0)
    waiting: list[tuple[int, int]] = []

    def settle(right: _Anchor) -> None:
        free = speech[slice(*speech.searchsorted([left.frame, right.frame]))]
        claims = [
            _claim(line, [place for _, place in run], scripts[line])
            for line, run in groupby(waiting, key=lambda wildcard: wildcard[0])
        ]
        for claim, share in _shares(claims, free, left, right, timeline):
            parts = np.array_split(share, len(claim.tokens))
            for place, part in zip(claim.tokens, parts, strict=True):
                own = part if len(part) else share[-1:]
                frames[claim.line][place] = own[0], own[-1] + 1

    for line, script in enumerate(scripts):
        for place, token in enumerate(script.tokens):
            first, end = frames[line][place].tolist()
            if token == UNKNOWN and (first >= 0 or not script.is_spelt):
                waiting.append((line, place))
            elif first >= 0 and token not in silent_tokens:
                if waiting:
                    settle(_Anchor(line, first))
                    waiting.clear()
                left = _Anchor(line, end)
    if waiting:
        settle(_Anchor(None, len(timeline.starts)))


def _claim(line: int, places: list[int], script: Script) -> _Claim:
    words = [word for word in script.words if word.first <= places[-1] and places[0] < word.end]
    signs = sum(len(word.text) for word in words)
    return _Claim(
        line, places, _SECONDS_FOR_EACH_WORD * len(words) + _SECONDS_FOR_EACH_SIGN * signs
    )


def _shares(
    claims: list[_Claim], free: Integers, left: _Anchor, right: _Anchor, timeline: Timeline
) -> list[tuple[_Claim, Integers]]:
    """Divide the `free` frames of speech among the claims. Some of either may be left over."""
    if not len(free):
        return []
    times = timeline.starts[free]
    ends_a_line = claims[0].line == left.line
    begins_a_line = claims[-1].line == right.line
    opening = timeline.starts[left.frame] if ends_a_line else times[0]
    closing = timeline.starts[right.frame] if begins_a_line else times[-1]
    if len(free) >= len(claims):
        # The longest silences part the lines.
        silences = np.diff(times)
        cuts = np.sort(np.argsort(-silences, kind="stable")[: len(claims) - 1])
        seconds = closing - opening - silences[cuts].sum()
        is_within_a_line = ends_a_line and left.line == right.line
        if is_within_a_line or seconds <= sum(claim.seconds for claim in claims):
            return list(zip(claims, np.split(free, cuts + 1), strict=True))
    # There is other speech as well, so only the claims that touch their line can be placed.
    shares = []
    if ends_a_line:
        count = _count_within(times - opening, claims[0].seconds)
        shares.append((claims[0], free[:count]))
        free = free[count:]
    if begins_a_line:
        count = _count_within(closing - timeline.starts[free[::-1]], claims[-1].seconds)
        shares.append((claims[-1], free[len(free) - count :]))
    return [(claim, share) for claim, share in shares if len(share)]


def _count_within(distances: Floats, seconds: float) -> int:
    """Count the frames up to the longest silence that begins within `seconds`."""
    silences = np.diff(distances, append=np.inf)[distances <= seconds]
    return 1 + int(silences.argmax()) if len(silences) else 0
