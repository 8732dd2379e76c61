"""Reading with libsndfile, which is the quicker for WAV and FLAC."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import soundfile

from asr_core.audio.header import Damage, Header, Unreadable
from asr_core.audio.samples import Samples
from asr_core.audio.source import Source, find_parts, is_unfinished_wav

# libsndfile reads a truncated WAV file as a shorter one, and mentions that only in its log.
_WAV_SIZES = re.compile(r"^data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_WAV_BYTES = 0x7F00_0000  # From here up, a size is a placeholder, written to a pipe.
_MAX_FULLY_DECODED_SECONDS = 600  # Of a longer file, only the end is tried.
_BLOCK = 1 << 16
_MAX_SAMPLES_AT_ONCE = 1 << 21


def read_header(source: Source) -> Header | Unreadable:
    """Return what the header of `source` says, without decoding anything."""
    try:
        with _open(source) as file:
            header = Header(file.frames, file.samplerate, file.channels)
            sizes = _WAV_SIZES.search(file.extra_info)
    except soundfile.LibsndfileError as error:
        return Unreadable(f"{source}: {error.error_string}")
    if not 0 < header.frames < 1 << 40:  # A stream has no length.
        return Unreadable(f"{source}: no samples")
    if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED_WAV_BYTES:
        reason = f"cut short, at {sizes[2]} of {sizes[1]} bytes of audio"
        return header._replace(damage=Damage(header.frames, reason))
    return header


def verify(source: Source, header: Header) -> Header | None:
    """Return `header` if libsndfile reads just that many samples of `source`, and can seek in it.

    Samples that are not finite are noted in the header as damage. None means that FFmpeg must look
    at the file.
    """
    with source.open() as raw, _open(source) as file:
        if is_unfinished_wav(raw) or not file.seekable() or file.subtype.startswith("MPEG"):
            return None
        if file.format != "FLAC" and re.match("PCM|.LAW", file.subtype):
            return header  # Any bytes are samples, and libsndfile has counted them.
        if len(find_parts(raw)) > 1:
            return None
        try:
            done = 0
            if header.seconds > _MAX_FULLY_DECODED_SECONDS:
                done = file.seek(max(0, header.frames - _BLOCK))
            blocks: Iterator[Samples]
            if detects_gaps(header):
                blocks = islice(_read_blocks(file, header.frames), 1)
            else:
                blocks = _read_blocks(file)
            for block in blocks:
                if not np.isfinite(block).all():
                    damage = Damage(done, "it has samples that are not finite")
                    return header._replace(damage=damage)
                done += block.shape[1]
        except soundfile.LibsndfileError:
            return None
    return header if done == header.frames else None


def detects_gaps(header: Header) -> bool:
    """Return whether `verify` reads a file with `header` at once, and so notices lost packets.

    soundfile seeks after each block, which makes up for a gap by repeating what has followed it.
    """
    return header.frames * header.channels <= _MAX_SAMPLES_AT_ONCE


def can_seek(source: Source) -> bool:
    """Return whether libsndfile can seek in `source`."""
    with _open(source) as file:
        return bool(file.seekable())


def count_samples(source: Source) -> int | None:
    """Return how many samples libsndfile decodes from `source`, or None if it fails."""
    try:
        return sum(block.shape[1] for block in read_blocks(source))
    except soundfile.LibsndfileError:
        return None


def read(source: Source, first: int, count: int) -> Samples:
    """Return up to `count` samples of `source` from the sample `first`, as (channels, time)."""
    with _open(source) as file:
        if first and file.seekable():
            file.seek(first)
            first = 0
        samples: Samples = file.read(first + count, "float32", always_2d=True)[first:].T
        return samples


def read_blocks(source: Source) -> Iterator[Samples]:
    """Yield all of `source` in blocks of (channels, time)."""
    with _open(source) as file:
        yield from _read_blocks(file)


def _read_blocks(file: soundfile.SoundFile, size: int = _BLOCK) -> Iterator[Samples]:
    while (block := file.read(size, "float32", always_2d=True)).size:
        yield block.T


@contextmanager
def _open(source: Source) -> Iterator[soundfile.SoundFile]:
    """Open the file without its name, from which libsndfile would guess a format for any bytes."""
    with (
        source.open() if source.span else source.path.open("rb", buffering=0) as file,
        # libsndfile closes the descriptor that it is given, also when it fails.
        soundfile.SoundFile(file if source.span else os.dup(file.fileno())) as audio,
    ):
        yield audio
