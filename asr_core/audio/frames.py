"""From FFmpeg's frames to samples. PyAV's `to_ndarray` would take about as long as decoding."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from asr_core.audio.downmix import weights_of
from asr_core.audio.samples import Samples, mono

Frame = Any
# For each of FFmpeg's sample formats: NumPy's type, its silence, and its full scale.
_TYPES = {"u8": ("u1", 128, 2**7), "s16": ("i2", 0, 2**15), "s32": ("i4", 0, 2**31)}
_TYPES |= {"s64": ("i8", 0, 2**63), "flt": ("f4", 0, 1), "dbl": ("f8", 0, 1)}


def samples_of(frame: Frame, channels: int) -> Samples:
    """(channels, time). A frame with other channels is mixed down, and put on all."""
    return np.array(_rows(frame, channels), np.float32)


def stretch_of(
    frames: Iterable[tuple[int, Frame]], channels: int, first: int, count: int
) -> Samples:
    """(channels, count), or less if the frames end. Each comes with its first sample."""
    stretch, done = np.empty((channels, count), np.float32), 0
    for sample, frame in frames if count else ():
        if (skipped := first + done - sample) < frame.samples:
            size = min(frame.samples - skipped, count - done)
            for channel, row in enumerate(_rows(frame, channels)):
                stretch[channel, done : done + size] = row[skipped : skipped + size]
            if (done := done + size) == count:
                break
    return stretch[:, :done]


def blocks_of(frames: Iterable[tuple[int, Frame]], channels: int, size: int) -> Iterator[Samples]:
    """Each but the last has `size` samples or a few more."""
    pieces, end = [], size
    for sample, frame in frames:
        pieces.append(samples_of(frame, channels))
        if sample + frame.samples >= end:
            yield np.concatenate(pieces, axis=1)
            pieces, end = [], sample + frame.samples + size
    if pieces:
        yield np.concatenate(pieces, axis=1)


def _rows(frame: Frame, channels: int) -> Sequence[np.ndarray] | np.ndarray:
    name, count = frame.format.name, frame.samples
    kind, silence, scale = _TYPES[name.removesuffix("p")]
    rows: Any
    if name.endswith("p"):  # planar
        planes = frame.planes
        if len(planes) > 8:  # PyAV 17 may count on past the last of eight.
            planes = planes[: frame.layout.nb_channels]
        rows = [np.frombuffer(plane, kind, count) for plane in planes]
    else:
        own = frame.layout.nb_channels
        rows = np.frombuffer(frame.planes[0], kind, count * own).reshape(count, own).T
    if kind != "f4":
        rows = (np.array(rows, np.float32) - np.float32(silence)) / np.float32(scale)
    if len(rows) == channels:
        return rows
    return [mono(np.array(rows), weights_of(frame.layout.name))] * channels
