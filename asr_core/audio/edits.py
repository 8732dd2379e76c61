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
    """A gap or an overlap in the decoded samples. All three fields count samples.

    Prepared sets store this as a list, so the order of the fields is fixed.
    """

    sample: int  # The index among the decoded samples.
    size: int  # The number of zeros before that sample, or if negative, of samples to drop.
    time: int  # The same place on the player's clock.


def to_decoded_sample(edits: Sequence[Edit], time: int) -> int:
    """Return the decoded sample that `edits` put at `time`, or the next if that is in a gap."""
    count = bisect_right(edits, time, key=_TIME)
    if not count:
        return time
    edit = edits[count - 1]
    return edit.sample + max(0, time - edit.time - edit.size)


def to_player_time(edits: Sequence[Edit], sample: int) -> int:
    """Return the time at which the first `sample` decoded samples have ended, given `edits`."""
    return sample + sum(edit.size for edit in edits if edit.sample < sample)


def select_edits(edits: Sequence[Edit], first: int, count: int) -> list[Edit]:
    """Return those of `edits` that are needed to read `count` samples from the time `first`."""
    start = max(0, bisect_right(edits, first, key=_TIME) - 1)
    return list(edits[start : bisect_left(edits, first + count, key=_TIME)])


def apply_edits(decoded: Samples, edits: Sequence[Edit], first: int, count: int) -> Samples:
    """Return a range of the player's clock as (channels, time).

    Args:
        decoded: The decoded samples as (channels, time), from the one that is played at `first`.
        edits: The edits of the recording, or those that `select_edits` gives for the range.
        first: The start of the range, in samples on the player's clock.
        count: The length of the range, in samples.
    """
    offset = to_decoded_sample(edits, first)
    local_edits = deque[Edit]()
    for edit in edits:
        start = max(edit.time, first)
        zeros = min(edit.time + edit.size, first + count) - start
        if zeros > 0:
            local_edits.append(Edit(edit.sample - offset, zeros, start - first))
        elif edit.size < 0 and first < edit.time < first + count:
            local_edits.append(Edit(edit.sample - offset, edit.size, start - first))
    return np.concatenate([decoded[:, :0], *apply_edits_to_blocks([decoded], local_edits)], axis=1)


def apply_edits_to_blocks(blocks: Iterable[Samples], edits: deque[Edit]) -> Iterator[Samples]:
    """Apply `edits` to consecutive `blocks` of (channels, time), and remove them from the deque.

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
