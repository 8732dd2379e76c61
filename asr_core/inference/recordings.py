"""Reading a file or an array as blocks of mono samples."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from asr_core import audio as audio_files
from asr_core.audio import Samples
from asr_core.errors import Refused
from asr_core.inference.arrays import as_channels, require_finite, validate_rate

log = logging.getLogger(__name__)
Audio = str | Path | ArrayLike
_BLOCK_SAMPLES = 1 << 16


class Recording(NamedTuple):
    """An open recording, whose blocks are read as they are needed."""

    blocks: Iterable[Samples]
    rate: int  # in Hz
    samples: int  # their number


@contextmanager
def open_recording(audio: Audio, rate: int | None) -> Iterator[Recording]:
    """Open `audio`, which is a file, or samples at `rate` Hz.

    Bad audio is refused, but perhaps only when its blocks are read.
    """
    if not isinstance(audio, str | os.PathLike):
        yield wrap_samples(audio, rate)
        return
    with _seekable(Path(os.path.expanduser(audio))) as path:
        source = audio_files.Source(path)
        header = audio_files.scan(source)
        if isinstance(header, audio_files.Unreadable):
            raise Refused(f"Cannot read {header.reason.replace(str(path), str(audio))}")
        if header.damage:
            log.warning(f"{audio}: {header.damage.reason}. The rest is transcribed.")
        yield Recording(_read_mono_blocks(source, header, str(audio)), header.rate, header.frames)


def wrap_samples(audio: ArrayLike, rate: int | None) -> Recording:
    """Return the recording of the samples in `audio`, which are at `rate` Hz."""
    channels = as_channels(audio)
    rate = validate_rate(rate)
    mono = audio_files.to_mono(channels)
    return Recording(
        np.split(mono, range(_BLOCK_SAMPLES, len(mono), _BLOCK_SAMPLES)), rate, len(mono)
    )


def _read_mono_blocks(
    source: audio_files.Source, header: audio_files.Header, name: str
) -> Iterator[Samples]:
    try:
        for block in audio_files.read_blocks(source, header):
            samples = audio_files.to_mono(block, header.downmix)
            require_finite(samples)
            yield samples
    except OSError as error:
        if not audio_files.is_file_error(error):
            raise
        raise Refused(f"Cannot read {name}: {error}") from error


@contextmanager
def _seekable(path: Path) -> Iterator[Path]:
    """Yield `path`, or for a pipe the path of a temporary copy of its contents."""
    if not (os.path.exists(path) and path.is_fifo()):
        yield path
        return
    # The copy has the same name, since a format without a header goes by its suffix.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        with path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield copy
