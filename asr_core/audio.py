"""Audio files: their headers, and the one way in which any becomes a model's input."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from lhotse.augmentation import Resample
from numpy.typing import NDArray

Samples = NDArray[np.float32]

# libsndfile reads a truncated WAV file as a shorter one, and mentions that only in its log.
_WAV_SIZES = re.compile(r"^data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_WAV_BYTES = 0x7F00_0000  # from here up, the size is a placeholder written to a pipe


@dataclass(frozen=True)
class Unreadable:
    reason: str
    storage_gone: bool = False  # most other files are unreadable too, so this one is not to blame


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int


def read_header(path: Path) -> Header | Unreadable:
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as audio:
            header = Header(audio.frames, audio.samplerate, audio.channels)
            sizes = _WAV_SIZES.search(audio.extra_info)
    except OSError as error:
        return Unreadable(f"{path}: {error.strerror}")
    except soundfile.LibsndfileError as error:
        return Unreadable(f"{path}: {error.error_string}")
    if not 0 < header.frames < 1 << 40:  # a stream that was cut short has no length
        return Unreadable(f"{path}: no samples")
    if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED_WAV_BYTES:
        return Unreadable(f"{path}: cut short, at {sizes[2]} of {sizes[1]} bytes of audio")
    return header


def mono(audio: np.ndarray) -> Samples:
    """(channels, time) or (time,) -> the mean of the channels."""
    return np.atleast_2d(audio).mean(axis=0, dtype=np.float32)


def resample(samples: Samples, rate: int, wanted: int) -> Samples:
    if rate == wanted:
        return samples
    return Resample(rate, wanted)(samples[None])[0].astype(np.float32, copy=False)
