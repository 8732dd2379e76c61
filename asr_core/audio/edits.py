"""Putting a sound track on the player's clock, by adding silence and dropping overlaps."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from asr_core.audio.samples import Samples

_SILENT_BLOCK = 1 << 16
_TIME = attrgetter("time")


class Edit(NamedTuple):
    """A place where the decoded samples and the player's clock part. All three count samples."""

    sample: int  # among the decoded samples
    size: int  # So many zeros go before that sample. If negative, so many samples are dropped.
    time: int  # on the player's clock


def decoded_sample(edits: Sequence[Edit], time: int) -> int:
    """Return the decoded sample that is played at `time`, or the next one if that is in a gap."""
    count = bisect_right(edits, time, key=_TIME)
    if not count:
        return time
    edit = edits[count - 1]
    return edit.sample + max(0, time - edit.time - edit.size)


def played_time(edits: Sequence[Edit], sample: int) -> int:
    """Return the time at which the first `sample` decoded samples have been played."""
    return sample + sum(edit.size for edit in edits if edit.sample < sample)


def edits_for(edits: Sequence[Edit], first: int, count: int) -> list[Edit]:
    """Return the edits that are needed to read `count` samples from the time `first`."""
    start = max(0, bisect_right(edits, first, key=_TIME) - 1)
    return list(edits[start : bisect_left(edits, first + count, key=_TIME)])


def edited_stretch(decoded: Samples, edits: Sequence[Edit], first: int, count: int) -> Samples:
    """Return `count` samples from the time `first`. `decoded` begins with what is played then."""
    offset = decoded_sample(edits, first)
    within = deque[Edit]()
    for edit in edits:
        start = max(edit.time, first)
        zeros = min(edit.time + edit.size, first + count) - start
        if zeros > 0:
            within.append(Edit(edit.sample - offset, zeros, start - first))
        elif edit.size < 0 and first < edit.time < first + count:
            within.append(Edit(edit.sample - offset, edit.size, start - first))
    return np.concatenate([decoded[:, :0], *edited_blocks([decoded], within)], axis=1)


def edited_blocks(blocks: Iterable[Samples], edits: deque[Edit]) -> Iterator[Samples]:
    """Apply `edits` to consecutive blocks of (channels, time), and use them up.

    More may be appended meanwhile, as long as each is there before the samples that follow it.
    """
    end = 0
    done = 0  # The decoded samples before this one have been given or dropped.
    channels = 0
    for block in blocks:
        channels = len(block)
        start = end
        end += block.shape[1]
        while edits and edits[0].sample < end:
            edit = edits.popleft()
            if done < edit.sample:
                yield block[:, done - start : edit.sample - start]
            done = edit.sample + max(0, -edit.size)
            yield from _silence(channels, edit.size)
        if done < end:
            yield block[:, done - start :]
            done = end
    while edits and edits[0].sample == end:
        yield from _silence(channels, edits.popleft().size)


def _silence(channels: int, count: int) -> Iterator[Samples]:
    for start in range(0, count, _SILENT_BLOCK):
        yield np.zeros((channels, min(_SILENT_BLOCK, count - start)), np.float32)
