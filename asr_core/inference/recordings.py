"""A file or an array, as blocks of samples in one channel."""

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
from asr_core.inference.arrays import as_channels, require_finite, whole_rate

log = logging.getLogger(__name__)
Audio = str | Path | ArrayLike
_BLOCK = 1 << 16


class Recording(NamedTuple):
    blocks: Iterable[Samples]
    rate: int
    samples: int


@contextmanager
def opened(audio: Audio, rate: int | None) -> Iterator[Recording]:
    """What is wrong with the audio is refused, perhaps only when its blocks are read."""
    if not isinstance(audio, str | os.PathLike):
        yield of_samples(audio, rate)
        return
    with _seekable(Path(os.path.expanduser(audio))) as path:
        source = audio_files.Source(path)
        header = audio_files.survey(source)
        if isinstance(header, audio_files.Unreadable):
            raise Refused(f"Cannot read {header.reason.replace(str(path), str(audio))}")
        if header.damage:
            log.warning(f"{audio}: {header.damage.reason}. The rest is transcribed.")
        yield Recording(_mono_blocks(source, header, str(audio)), header.rate, header.frames)


def of_samples(audio: ArrayLike, rate: int | None) -> Recording:
    channels = as_channels(audio)
    rate = whole_rate(rate)
    whole = audio_files.mono(channels)
    return Recording(np.split(whole, range(_BLOCK, len(whole), _BLOCK)), rate, len(whole))


def _mono_blocks(
    source: audio_files.Source, header: audio_files.Header, name: str
) -> Iterator[Samples]:
    try:
        for block in audio_files.blocks(source, header):
            samples = audio_files.mono(block, header.downmix)
            require_finite(samples)
            yield samples
    except OSError as error:
        if not audio_files.is_fault_of_the_file(error):
            raise
        raise Refused(f"Cannot read {name}: {error}") from error


@contextmanager
def _seekable(path: Path) -> Iterator[Path]:
    """What comes through a pipe is put in a file first."""
    if not (os.path.exists(path) and path.is_fifo()):
        yield path
        return
    # The copy has the same name, since a format without a header goes by its suffix.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        with path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield copy
