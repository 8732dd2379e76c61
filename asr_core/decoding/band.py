"""The band of a long text that each frame can lie in, which makes forced alignment linear.

Anchors are runs of tokens that the greedy transcript and the text share. Their longest chain in the
same order says roughly where each line is, whatever either side has in addition.
"""

import math
from array import array
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
_MARGIN = 160  # in tokens, by which an anchor may be wrong
# Between distant anchors, the path stays this near to an even pace.
_REACH_FRAMES = 1000
_REACH_TOKENS = 500
# Of a run that the text repeats, this many places are tried: those nearest to an even pace.
_MAX_MATCHES = 32


class Band(NamedTuple):
    """The range of CTC states for each frame, and for one more frame before and after them."""

    low: Integers
    high: Integers


def find_band(greedy: Integers, greedy_frames: Integers, text: Integers, frames: int) -> Band:
    """Find the CTC states that each frame may be in. For a short text, those are all states.

    Args:
        greedy: The tokens of the greedy transcript.
        greedy_frames: The frame at which each of them begins.
        text: The tokens to align.
        frames: The number of frames.
    """
    if len(text) <= _REACH_TOKENS:
        return Band(np.zeros(frames + 2, np.int64), np.full(frames + 2, 2 * len(text) + 1))
    in_greedy, in_text = _chain_anchors(greedy, text)
    times = np.concatenate([[-1], greedy_frames[in_greedy], [frames]])
    places = np.concatenate([[0], in_text, [len(text)]])
    frame_numbers = np.arange(-1, frames + 1)

    def interpolate(ahead: int) -> NDArray[np.float64]:
        return np.interp(frame_numbers + ahead, times, places)

    before = places[(times.searchsorted(frame_numbers) - 1).clip(min=0)]
    after = places[times.searchsorted(frame_numbers, "right").clip(max=len(times) - 1)]
    even = interpolate(0)
    low = np.maximum(before, np.minimum(interpolate(-_REACH_FRAMES), even - _REACH_TOKENS))
    high = np.minimum(after, np.maximum(interpolate(_REACH_FRAMES), even + _REACH_TOKENS))
    low = (low - _MARGIN).clip(min=0)
    high = (high + _MARGIN).clip(max=len(text))
    return Band(2 * low.astype(np.int64), 2 * high.astype(np.int64) + 1)


def _chain_anchors(greedy: Integers, text: Integers) -> tuple[list[int], list[int]]:
    """Return the anchors' positions in both, by Hunt and Szymanski's longest common subsequence."""
    size = _choose_anchor_length(text)
    places = defaultdict(list)
    for place in range(len(text) - size + 1):
        places[text[place : place + size].tobytes()].append(place)
    # The last place in the text, and the last link, of the best chain of each length.
    ends: list[int] = []
    last_links: list[int] = []
    links = array("i")  # three numbers each: the two places, and the link before
    for position in range(len(greedy) - size + 1):
        matches = places.get(greedy[position : position + size].tobytes(), [])
        nearest = bisect_left(matches, position * len(text) / len(greedy))
        first = max(0, min(nearest - _MAX_MATCHES // 2, len(matches) - _MAX_MATCHES))
        for place in reversed(matches[first : first + _MAX_MATCHES]):
            length = bisect_left(ends, place)
            if ends[length : length + 1] != [place]:
                links.extend((position, place, last_links[length - 1] if length else -1))
                ends[length : length + 1] = [place]
                last_links[length : length + 1] = [len(links) - 3]
    in_greedy = []
    in_text = []
    link = last_links[-1] if last_links else -1
    while link >= 0:
        position, place, link = links[link : link + 3]
        in_greedy.append(position)
        in_text.append(place)
    return in_greedy[::-1], in_text[::-1]


def _choose_anchor_length(text: Integers) -> int:
    """Return a number of tokens in a row that is unlikely to be found in `text` by chance."""
    shares = np.unique(text, return_counts=True)[1] / len(text)
    entropy = float(-(shares * np.log(shares)).sum())
    return 2 + math.ceil(math.log(len(text)) / max(entropy, 1.0))
