"""What is known of a recording once it has been decoded, and how to get to a stretch of it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np
import soundfile
from numpy.typing import NDArray

from asr_core.audio.edits import Edit, decoded_sample, edits_for
from asr_core.audio.samples import Weights
from asr_core.audio.source import Span
from asr_core.errors import Ended
from asr_core.storage import disk
from asr_core.system.oom import is_out_of_memory

WARM_UP_SECONDS = 0.4  # a decoder that starts in the middle of a stream is wrong at first
_LOWEST_RATE = 100
_HIGHEST_RATE = 768_000


class Undecodable(OSError):
    """A decoder has failed on a file."""


def is_fault_of_the_file(error: Exception) -> bool:
    """Tell a decoder's failure from a stop that was asked for, a full disk and lack of memory."""
    return not (isinstance(error, Ended) or is_out_of_memory(error) or disk.as_failure(error))


@contextmanager
def blaming_the_file() -> Iterator[None]:
    """Raise whatever a decoder raises as an OSError, if the file is at fault."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not is_fault_of_the_file(error):
            raise
        if isinstance(error, soundfile.LibsndfileError):  # whose text names a file descriptor
            raise Undecodable(error.error_string) from error
        raise Undecodable(f"its decoder has failed ({type(error).__name__}: {error})") from error


def rate_problem(rate: int) -> str | None:
    """Name a rate that only a damaged header has. Resampling from it could fill the memory."""
    if _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        return None
    return f"its sampling rate of {rate} Hz is not from {_LOWEST_RATE} to {_HIGHEST_RATE} Hz"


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

    sample: int  # how many have been decoded before it
    number: int  # how many packets its part has before it
    position: int  # in the bytes of its part
    time: int  # in the container's own units
    checksum: int


class Route(TypedDict):
    """How FFmpeg gets to a stretch. Prepared sets store this."""

    parts: list[Span]  # those that hold the stretch
    sample: int  # the first part's first
    marks: list[Mark]  # none; or where the decoder starts, and from where it is right
    edits: list[Edit]  # those that put the stretch on the player's clock


class Index(NamedTuple):
    parts: list[Span]
    starts: list[int]  # the first sample of each part
    marks: NDArray[np.int64]  # a `Mark` in each row
    edits: list[Edit]


class Damage(NamedTuple):
    sample: int  # the recording is sound up to here
    reason: str


class Header(NamedTuple):
    frames: int  # on the player's clock
    rate: int
    channels: int
    ffmpeg: Index | None = None
    libsndfile: bool = True  # whether that reads it rightly
    damage: Damage | None = None
    downmix: Weights | None = None  # for a known layout of more than two channels

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    @property
    def decoded_frames(self) -> int:
        """The length of the sound track by itself, without the silence of its gaps."""
        return decoded_sample(self.ffmpeg.edits, self.frames) if self.ffmpeg else self.frames

    def route(self, first: int, count: int) -> Route | None:
        """None if libsndfile is to read these samples, as it does unless it is wrong or slow."""
        if self.ffmpeg is None or (self.libsndfile and first == 0):
            return None
        parts, starts, marks, edits = self.ffmpeg
        edits = edits_for(edits, first, count)
        end = decoded_sample(edits, first + count)
        first = decoded_sample(edits, first)
        part = bisect_right(starts, first) - 1
        needed = parts[part : bisect_left(starts, end)]
        route = Route(parts=needed, sample=starts[part], marks=[], edits=edits)
        samples = marks[:, 0]
        if (right := bisect_right(samples, first) - 1) > 0:
            start = bisect_right(samples, samples[right] - WARM_UP_SECONDS * self.rate) - 1
            if start >= 0 and samples[start] > starts[part]:
                route["marks"] = [Mark(*marks[row].tolist()) for row in (start, right)]
        return route
