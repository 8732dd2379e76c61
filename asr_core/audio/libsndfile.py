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
from asr_core.audio.source import Source, joined_parts, outruns_its_header

# libsndfile reads a truncated WAV file as a shorter one, and mentions that only in its log.
_WAV_SIZES = re.compile(r"^data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_WAV_BYTES = 0x7F00_0000  # from here up, the size is a placeholder written to a pipe
_DECODED_WHOLE_SECONDS = 600  # of a longer file, only the end is tried
_BLOCK = 1 << 16
_MOST_SAMPLES_AT_ONCE = 1 << 21


def claim(source: Source) -> Header | Unreadable:
    """What the file's header says."""
    try:
        with _opened(source) as file:
            header = Header(file.frames, file.samplerate, file.channels)
            sizes = _WAV_SIZES.search(file.extra_info)
    except soundfile.LibsndfileError as error:
        return Unreadable(f"{source}: {error.error_string}")
    if not 0 < header.frames < 1 << 40:  # a stream has no length
        return Unreadable(f"{source}: no samples")
    if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED_WAV_BYTES:
        reason = f"cut short, at {sizes[2]} of {sizes[1]} bytes of audio"
        return header._replace(damage=Damage(header.frames, reason))
    return header


def confirm(source: Source, header: Header) -> Header | None:
    """The claim, if libsndfile reads that much, can seek in it, and there is no more."""
    with source.open() as window, _opened(source) as file:
        if outruns_its_header(window) or not file.seekable() or file.subtype.startswith("MPEG"):
            return None
        if file.format != "FLAC" and re.match("PCM|.LAW", file.subtype):
            return header  # any bytes are samples, and libsndfile has counted them
        if len(joined_parts(window)) > 1:
            return None
        try:
            done = 0
            if header.seconds > _DECODED_WHOLE_SECONDS:
                done = file.seek(max(0, header.frames - _BLOCK))
            at_once = islice(_blocks(file, header.frames), 1)
            for block in at_once if notices_gaps(header) else _blocks(file):
                if not np.isfinite(block).all():
                    return header._replace(
                        damage=Damage(done, "it has samples that are not finite")
                    )
                done += block.shape[1]
        except soundfile.LibsndfileError:
            return None
    return header if done == header.frames else None


def notices_gaps(header: Header) -> bool:
    """Whether `confirm` reads the file at once, and so finds it short if it lacks packets.

    soundfile seeks after each block, which makes up for a gap by repeating what has followed it.
    """
    return header.frames * header.channels <= _MOST_SAMPLES_AT_ONCE


def can_seek(source: Source) -> bool:
    with _opened(source) as file:
        return bool(file.seekable())


def count(source: Source) -> int | None:
    """How many samples it decodes; None if it fails."""
    try:
        return sum(block.shape[1] for block in blocks(source))
    except soundfile.LibsndfileError:
        return None


def read(source: Source, first: int, count: int) -> Samples:
    with _opened(source) as file:
        if first and file.seekable():
            file.seek(first)
            first = 0
        samples: Samples = file.read(first + count, "float32", always_2d=True)[first:].T
        return samples


def blocks(source: Source) -> Iterator[Samples]:
    with _opened(source) as file:
        yield from _blocks(file)


def _blocks(file: soundfile.SoundFile, size: int = _BLOCK) -> Iterator[Samples]:
    while (block := file.read(size, "float32", always_2d=True)).size:
        yield block.T


@contextmanager
def _opened(source: Source) -> Iterator[soundfile.SoundFile]:
    """Never by its name, from which libsndfile would guess a format for any bytes."""
    with (
        source.open() if source.span else source.path.open("rb", buffering=0) as file,
        # libsndfile closes the descriptor that it is given, also when it fails.
        soundfile.SoundFile(file if source.span else os.dup(file.fileno())) as audio,
    ):
        yield audio
