"""The properties of a recording that has been decoded once, and how to seek in it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np
import soundfile
from numpy.typing import NDArray

from asr_core.audio.edits import Edit, select_edits, to_decoded_sample
from asr_core.audio.samples import Weights
from asr_core.audio.source import Span
from asr_core.errors import Ended
from asr_core.storage import disk
from asr_core.system.oom import is_out_of_memory

WARM_UP_SECONDS = 0.4  # A decoder that starts in the middle of a stream is wrong at first.
_MIN_RATE = 100
_MAX_RATE = 768_000


class Undecodable(OSError):
    """The failure of a decoder on a file."""


def is_file_error(error: Exception) -> bool:
    """Return whether `error` is not from a requested stop, a full disk or a lack of memory."""
    return not (isinstance(error, Ended) or is_out_of_memory(error) or disk.as_failure(error))


@contextmanager
def as_file_errors() -> Iterator[None]:
    """Raise whatever a decoder raises as an OSError, if the file is at fault."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not is_file_error(error):
            raise
        if isinstance(error, soundfile.LibsndfileError):  # Its text names a file descriptor.
            raise Undecodable(error.error_string) from error
        raise Undecodable(f"its decoder has failed ({type(error).__name__}: {error})") from error


def describe_bad_rate(rate: int) -> str | None:
    """Return the reason to refuse `rate`, or None if it is plausible.

    Only a damaged header has such a rate, and resampling from it could fill the memory.
    """
    if _MIN_RATE <= rate <= _MAX_RATE:
        return None
    return f"its sampling rate of {rate} Hz is not from {_MIN_RATE} to {_MAX_RATE} Hz"


@dataclass(frozen=True)
class Unreadable:
    """The result for audio that cannot be used.

    Attributes:
        reason: The message for the user.
        storage_gone: Whether most other files are unreadable too, so that this one is not to blame.
        cause: The heading under which summaries count it.
    """

    reason: str
    storage_gone: bool = False
    cause: str = field(default="unreadable audio", kw_only=True)

    @classmethod
    def from_error(cls, error: OSError, file: object) -> "Unreadable":
        """Describe the `error` that reading `file` has raised."""
        cause = "missing audio" if isinstance(error, FileNotFoundError) else "unreadable audio"
        return cls(f"{file}: {error.strerror or error}", cause=cause)


class SeekPoint(NamedTuple):
    """A packet that can be found again.

    Prepared sets store this as a list, so the order of the fields is fixed.
    """

    sample: int  # The number of samples that are decoded before it.
    number: int  # The number of packets that its part has before it.
    position: int  # Its byte offset within its part.
    time: int  # Its timestamp, in the container's time base.
    checksum: int  # The CRC-32 of its bytes.


class Route(TypedDict):
    """The way in which FFmpeg reaches a range of samples. Prepared sets store this with its keys.

    Attributes:
        parts: The parts of the file that hold the range.
        sample: The first decoded sample of the first of those parts.
        marks: The seek point at which the decoder starts, and the one from which its output is
            correct. If this is empty, the part is decoded from its start.
        edits: The edits that put the range on the player's clock.
    """

    parts: list[Span]
    sample: int
    marks: list[SeekPoint]
    edits: list[Edit]


class Index(NamedTuple):
    """The table of a whole recording from which each `Route` is made."""

    parts: list[Span]
    starts: list[int]  # The first decoded sample of each part.
    seek_points: NDArray[np.int64]  # A `SeekPoint` in each row.
    edits: list[Edit]


class Damage(NamedTuple):
    """The first damage in a recording."""

    sample: int  # The recording is intact up to here, on the player's clock.
    reason: str


class Header(NamedTuple):
    """A recording's length and format, and the decoders that can read it.

    Attributes:
        frames: The number of samples in each channel, on the player's clock.
        rate: The sampling rate in Hz.
        channels: The number of channels.
        ffmpeg: The index for FFmpeg, or None if libsndfile alone reads the recording.
        libsndfile: Whether libsndfile reads the recording correctly.
        damage: The first damage, if there is any.
        downmix: The weights for a known layout of more than two channels.
    """

    frames: int
    rate: int
    channels: int
    ffmpeg: Index | None = None
    libsndfile: bool = True
    damage: Damage | None = None
    downmix: Weights | None = None

    @property
    def seconds(self) -> float:
        """The duration on the player's clock."""
        return self.frames / self.rate

    @property
    def decoded_frames(self) -> int:
        """The length of the sound track by itself, without the silence of its gaps."""
        return to_decoded_sample(self.ffmpeg.edits, self.frames) if self.ffmpeg else self.frames

    def find_route(self, first: int, count: int) -> Route | None:
        """Return how FFmpeg reaches `count` samples from the time `first`.

        The result is None if libsndfile is to read them, as it does unless it is wrong or slow.
        """
        if self.ffmpeg is None or (self.libsndfile and first == 0):
            return None
        parts, starts, seek_points, edits = self.ffmpeg
        edits = select_edits(edits, first, count)
        end = to_decoded_sample(edits, first + count)
        first = to_decoded_sample(edits, first)
        part = bisect_right(starts, first) - 1
        needed = parts[part : bisect_left(starts, end)]
        route = Route(parts=needed, sample=starts[part], marks=[], edits=edits)
        samples = seek_points[:, 0]
        target = bisect_right(samples, first) - 1
        if target > 0:
            start = bisect_right(samples, samples[target] - WARM_UP_SECONDS * self.rate) - 1
            if start >= 0 and samples[start] > starts[part]:
                route["marks"] = [SeekPoint(*seek_points[row].tolist()) for row in (start, target)]
        return route
