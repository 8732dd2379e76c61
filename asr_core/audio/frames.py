"""From FFmpeg's frames to samples. PyAV's `to_ndarray` would take about as long as decoding."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from asr_core.audio.downmix import compute_weights
from asr_core.audio.samples import Samples, to_mono

Frame = Any
# For each of FFmpeg's sample formats: NumPy's type, its silence, and its full scale.
_TYPES = {
    "u8": ("u1", 128, 2**7),
    "s16": ("i2", 0, 2**15),
    "s32": ("i4", 0, 2**31),
    "s64": ("i8", 0, 2**63),
    "flt": ("f4", 0, 1),
    "dbl": ("f8", 0, 1),
}


def to_samples(frame: Frame, channels: int) -> Samples:
    """Convert `frame` to (channels, time).

    A frame with another number of `channels` is mixed down, and the mix is put on every channel.
    """
    return np.array(_channel_rows(frame, channels), np.float32)


def collect_range(
    frames: Iterable[tuple[int, Frame]], channels: int, first: int, count: int
) -> Samples:
    """Return a range of the decoded samples as (channels, count), or fewer if the frames end.

    Args:
        frames: The frames in order, each after the index of its first sample.
        channels: The number of channels of the result.
        first: The index of the range's first sample.
        count: The length of the range, in samples.
    """
    result = np.empty((channels, count), np.float32)
    if not count:
        return result
    done = 0
    for sample, frame in frames:
        skipped = first + done - sample
        if skipped >= frame.samples:
            continue
        size = min(frame.samples - skipped, count - done)
        for channel, row in enumerate(_channel_rows(frame, channels)):
            result[channel, done : done + size] = row[skipped : skipped + size]
        done += size
        if done == count:
            break
    return result[:, :done]


def group_into_blocks(
    frames: Iterable[tuple[int, Frame]], channels: int, size: int
) -> Iterator[Samples]:
    """Yield the decoded samples in blocks of (channels, time).

    Args:
        frames: The frames in order, each after the index of its first sample.
        channels: The number of channels of each block.
        size: Each block but the last has this many samples, or a few more.
    """
    pieces = []
    end = size
    for sample, frame in frames:
        pieces.append(to_samples(frame, channels))
        if sample + frame.samples >= end:
            yield np.concatenate(pieces, axis=1)
            pieces = []
            end = sample + frame.samples + size
    if pieces:
        yield np.concatenate(pieces, axis=1)


def _channel_rows(frame: Frame, channels: int) -> Sequence[np.ndarray] | np.ndarray:
    name = frame.format.name
    count = frame.samples
    dtype, silence, scale = _TYPES[name.removesuffix("p")]
    rows: Any
    if name.endswith("p"):  # A planar format has a buffer for each channel.
        planes = frame.planes
        if len(planes) > 8:  # PyAV 17 may count on past the last of eight.
            planes = planes[: frame.layout.nb_channels]
        rows = [np.frombuffer(plane, dtype, count) for plane in planes]
    else:
        frame_channels = frame.layout.nb_channels
        rows = (
            np.frombuffer(frame.planes[0], dtype, count * frame_channels)
            .reshape(count, frame_channels)
            .T
        )
    if dtype != "f4":
        rows = (np.array(rows, np.float32) - np.float32(silence)) / np.float32(scale)
    if len(rows) == channels:
        return rows
    return [to_mono(np.array(rows), compute_weights(frame.layout.name))] * channels
