"""A file or an array, as blocks of samples in one channel."""

import logging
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

log = logging.getLogger(__name__)
Audio = str | Path | ArrayLike
_BLOCK = 1 << 16
_SHAPES = "Samples must be (time,) or (time, channels), with a sampling_rate."


class Recording(NamedTuple):
    blocks: Iterable[Samples]
    rate: int
    samples: int


@contextmanager
def opened(audio: Audio, rate: int | None) -> Iterator[Recording]:
    """What is wrong with the audio is refused, perhaps only when its blocks are read."""
    if not isinstance(audio, str | Path):
        yield of_samples(audio, rate)
        return
    with _seekable(Path(audio).expanduser()) as path:
        source = audio_files.Source(path)
        if isinstance(header := audio_files.survey(source), audio_files.Unreadable):
            raise Refused(f"Cannot read {header.reason.replace(str(path), str(audio))}")
        if header.damage:
            log.warning(f"{audio}: {header.damage.reason}. The rest is transcribed.")

        def blocks() -> Iterator[Samples]:
            try:
                yield from (
                    _finite(audio_files.mono(x)) for x in audio_files.blocks(source, header)
                )
            except audio_files.ERRORS as error:
                raise Refused(f"Cannot read {audio}: {error}") from error

        yield Recording(blocks(), header.rate, header.frames)


def of_samples(audio: ArrayLike, rate: int | None) -> Recording:
    if not rate or rate < 0:
        raise Refused(_SHAPES)
    whole = audio_files.mono(as_channels(audio))
    return Recording(np.split(whole, range(_BLOCK, len(whole), _BLOCK)), rate, len(whole))


def as_channels(audio: ArrayLike) -> np.ndarray:
    """(time,) or (time, channels), of floats or integers -> (channels, time), from -1 to 1."""
    samples = np.asarray(audio)
    if np.issubdtype(samples.dtype, np.signedinteger):
        samples = samples / -float(np.iinfo(samples.dtype).min)
    if not (samples.ndim == 1 or (samples.ndim == 2 and 0 < samples.shape[1] <= 64)):
        raise Refused(_SHAPES)
    return _finite(np.atleast_2d(samples.T))


def _finite(samples: Samples) -> Samples:
    if not np.isfinite(samples).all():
        raise Refused("The audio has samples that are not finite. Restore or convert it.")
    return samples


@contextmanager
def _seekable(path: Path) -> Iterator[Path]:
    """What comes through a pipe is put in a file first."""
    if not path.is_fifo():
        yield path
        return
    with path.open("rb") as pipe, tempfile.NamedTemporaryFile(suffix=path.suffix) as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)
