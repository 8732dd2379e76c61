"""Choosing the decoder for a recording, and reading it.

PyAV is imported where it is needed, so that a corpus of WAV or FLAC files never loads FFmpeg.
"""

import importlib
from collections.abc import Iterator
from contextlib import closing

import soundfile

from asr_core.audio import frames, libsndfile
from asr_core.audio.header import Damage, Header, Route, Unreadable
from asr_core.audio.samples import Samples
from asr_core.audio.source import Source

ERRORS = (OSError, soundfile.SoundFileError)  # of `read` and `blocks`
# How the formats begin that libsndfile misreads without a word: some MP3, VOC and Wave64 files.
_MP3, _VOC_OR_W64 = (b"ID3", b"\xff"), (b"Creative", b"riff")
_BLOCK = 1 << 16
_SAME_SECONDS = 0.05  # two decoders may differ by the padding of a last block


def survey(source: Source) -> Header | Unreadable:
    """The recording's true length, for which it is decoded; and how to seek in it."""
    try:
        with source.open() as window:
            start = window.at(0, 8)
        if start.startswith(_MP3 + _VOC_OR_W64):
            return _ffmpeg_first(source, start.startswith(_MP3))
        return _libsndfile_first(source, is_exact=start.startswith((b"fLaC", b"OggS")))
    except OSError as error:
        return Unreadable.of(error, source)


def claim(source: Source) -> Header | Unreadable:
    """What the header says to libsndfile. That is quick to find, and may be wrong."""
    try:
        return libsndfile.claim(source)
    except OSError as error:
        return Unreadable.of(error, source)


def _ffmpeg_first(source: Source, is_mp3: bool) -> Header | Unreadable:
    """libsndfile is asked last here, since it prints complaints about files that it misreads."""
    from asr_core.audio import marking

    if isinstance(found := marking.survey(source), Unreadable):
        return found
    header, stated = found
    if not is_mp3 or header.damage or (stated and abs(stated - header.seconds) > 1e-3):
        return header
    claim = libsndfile.claim(source)
    return header._replace(libsndfile=isinstance(claim, Header) and claim[:3] == header[:3])


def _libsndfile_first(source: Source, *, is_exact: bool) -> Header | Unreadable:
    """`is_exact`: the format states its length, so a file that gives less has lost some."""
    claim = libsndfile.claim(source)
    if isinstance(claim, Header) and (confirmed := libsndfile.confirm(source, claim)):
        return confirmed
    from asr_core.audio import marking

    found = marking.survey(source)
    if isinstance(found, Unreadable):
        is_its_own = isinstance(claim, Header) and libsndfile.count(source) == claim.frames
        return claim if is_its_own else found
    header = found[0]
    if isinstance(claim, Unreadable):
        return header
    damage = header.damage or claim.damage
    if is_exact and not damage and header.seconds < claim.seconds - _SAME_SECONDS:
        reason = f"cut short or damaged, with {header.seconds:.2f} of {claim.seconds:.2f} s"
        damage = Damage(header.frames, reason)
    if damage:
        return header._replace(damage=damage)
    is_alike = abs(header.seconds - claim.seconds) < _SAME_SECONDS and libsndfile.can_seek(source)
    if is_alike and libsndfile.count(source) == claim.frames:
        return header._replace(libsndfile=True) if claim[:3] == header[:3] else claim
    return header


def load_ffmpeg() -> None:
    """Before a memory cap is set, under which loading it could fail like a bad file."""
    importlib.import_module("asr_core.audio.ffmpeg")


def read(
    source: Source, route: Route | None, rate: int, channels: int, first: int, count: int
) -> Samples:
    """(channels, count), by a route from the `Header`. A file that has changed may give fewer."""
    if route is None:
        return libsndfile.read(source, first, count)
    from asr_core.audio import ffmpeg

    with closing(ffmpeg.follow(source, route, rate, channels)) as decoded:
        return frames.stretch_of(decoded, channels, first, count)


def blocks(source: Source, header: Header) -> Iterator[Samples]:
    """All of a recording, as (channels, time), in bounded memory."""
    if header.ffmpeg is None:
        yield from libsndfile.blocks(source)
        return
    from asr_core.audio import ffmpeg

    route = Route(parts=header.ffmpeg.parts, sample=0, marks=[])
    with closing(ffmpeg.follow(source, route, header.rate, header.channels)) as decoded:
        yield from frames.blocks_of(decoded, header.channels, _BLOCK)
