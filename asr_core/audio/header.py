"""What is known of a recording once it has been decoded, and how to get to a stretch of it."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from asr_core.audio.source import Span

WARM_UP_SECONDS = 0.4  # a decoder that starts in the middle of a stream is wrong at first


@dataclass(frozen=True)
class Unreadable:
    reason: str
    storage_gone: bool = False  # most other files are unreadable too, so this one is not to blame
    cause: str = field(default="unreadable audio", kw_only=True)  # what it is counted as

    @classmethod
    def of(cls, error: OSError, file: object) -> "Unreadable":
        cause = "missing audio" if isinstance(error, FileNotFoundError) else "unreadable audio"
        return cls(f"{file}: {error.strerror or error}", cause=cause)


class Mark(NamedTuple):
    """A packet that can be found again."""

    sample: int  # how many the recording has before it
    number: int  # how many packets its part has before it
    position: int  # in the bytes of its part
    time: int  # in the container's own units
    checksum: int


class Route(TypedDict):
    """How FFmpeg gets to a stretch. Prepared sets store this."""

    parts: list[Span]  # those that hold the stretch
    sample: int  # the first part's first
    marks: list[Mark]  # none; or where the decoder starts, and from where it is right


class Index(NamedTuple):
    parts: list[Span]
    starts: list[int]  # the first sample of each part
    marks: NDArray[np.int64]  # a `Mark` in each row


class Damage(NamedTuple):
    sample: int  # the recording is sound up to here
    reason: str


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int
    ffmpeg: Index | None = None
    libsndfile: bool = True  # whether that reads it rightly
    damage: Damage | None = None

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    def route(self, first: int, count: int) -> Route | None:
        """None if libsndfile is to read these samples, as it does unless it is wrong or slow."""
        if self.ffmpeg is None or (self.libsndfile and first == 0):
            return None
        parts, starts, marks = self.ffmpeg
        part = bisect_right(starts, first) - 1
        route = Route(
            parts=parts[part : bisect_left(starts, first + count)], sample=starts[part], marks=[]
        )
        samples = marks[:, 0]
        if (right := bisect_right(samples, first) - 1) > 0:
            start = bisect_right(samples, samples[right] - WARM_UP_SECONDS * self.rate) - 1
            if start >= 0 and samples[start] > starts[part]:
                route["marks"] = [Mark(*marks[row].tolist()) for row in (start, right)]
        return route
