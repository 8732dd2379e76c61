"""Where in a long text each frame can be, so that aligning takes time and memory in proportion.

Anchors are runs of tokens that the greedy transcript and the text share. Their longest chain in
the same order says roughly where each line is, whatever either side has in addition.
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
# Between anchors that are far apart, the path stays this near to an even pace.
_REACH_FRAMES, _REACH_TOKENS = 1000, 500
_MOST_RIVALS = 32  # of a run that the text repeats, the places nearest to an even pace are tried


class Band(NamedTuple):
    """The range of CTC states for each frame, and for one more before and after them."""

    low: Integers
    high: Integers


def find_band(heard: Integers, heard_at: Integers, text: Integers, frames: int) -> Band:
    """`heard` are the greedy tokens, and `heard_at` their frames."""
    if len(text) <= _REACH_TOKENS:
        return Band(np.zeros(frames + 2, np.int64), np.full(frames + 2, 2 * len(text) + 1))
    in_heard, in_text = _chain(heard, text)
    times = np.concatenate([[-1], heard_at[in_heard], [frames]])
    places = np.concatenate([[0], in_text, [len(text)]])
    now = np.arange(-1, frames + 1)

    def paced(ahead: int) -> NDArray[np.float64]:
        return np.interp(now + ahead, times, places)

    before = places[(times.searchsorted(now) - 1).clip(min=0)]
    after = places[times.searchsorted(now, "right").clip(max=len(times) - 1)]
    low = np.maximum(before, np.minimum(paced(-_REACH_FRAMES), paced(0) - _REACH_TOKENS))
    high = np.minimum(after, np.maximum(paced(_REACH_FRAMES), paced(0) + _REACH_TOKENS))
    low, high = (low - _MARGIN).clip(min=0), (high + _MARGIN).clip(max=len(text))
    return Band(2 * low.astype(np.int64), 2 * high.astype(np.int64) + 1)


def _chain(heard: Integers, text: Integers) -> tuple[list[int], list[int]]:
    """The places of the anchors in each, by Hunt and Szymanski's longest common subsequence."""
    size, places = _telling_length(text), defaultdict(list)
    for place in range(len(text) - size + 1):
        places[text[place : place + size].tobytes()].append(place)
    ends, last_links = list[int](), list[int]()  # of the best chain of each length
    links = array("i")  # three numbers each: the two places, and the link before
    for own in range(len(heard) - size + 1):
        rivals = places.get(heard[own : own + size].tobytes(), [])
        nearest = bisect_left(rivals, own * len(text) / len(heard))
        first = max(0, min(nearest - _MOST_RIVALS // 2, len(rivals) - _MOST_RIVALS))
        for place in reversed(rivals[first : first + _MOST_RIVALS]):
            length = bisect_left(ends, place)
            if ends[length : length + 1] != [place]:
                links.extend((own, place, last_links[length - 1] if length else -1))
                ends[length : length + 1] = [place]
                last_links[length : length + 1] = [len(links) - 3]
    in_heard, in_text, link = [], [], last_links[-1] if last_links else -1
    while link >= 0:
        own, place, link = links[link : link + 3]
        in_heard.append(own)
        in_text.append(place)
    return in_heard[::-1], in_text[::-1]


def _telling_length(text: Integers) -> int:
    """So many tokens are unlikely to be found in the text by chance."""
    shares = np.unique(text, return_counts=True)[1] / len(text)
    entropy = float(-(shares * np.log(shares)).sum())
    return 2 + math.ceil(math.log(len(text)) / max(entropy, 1.0))
