"""Choosing the decoder for a recording, and reading it.

PyAV is imported where it is needed, so that mono and stereo WAV or FLAC files never load FFmpeg.
"""

import importlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing

from asr_core.audio import libsndfile, ogg
from asr_core.audio.edits import Edit, decoded_sample, edited_blocks, edited_stretch
from asr_core.audio.header import (
    Damage,
    Header,
    Route,
    Unreadable,
    blaming_the_file,
    is_fault_of_the_file,
    rate_problem,
)
from asr_core.audio.samples import Samples, Weights
from asr_core.audio.source import Source

# How the formats begin that libsndfile misreads without a word: some MP3, VOC and Wave64 files.
_MP3, _VOC_OR_W64 = (b"ID3", b"\xff"), (b"Creative", b"riff")
_OGG = ogg.SIGNATURE
# In these formats libsndfile and FFmpeg give the channels in the same order.
_IN_FFMPEGS_ORDER = (b"RIFF", b"RF64", b"fLaC", b"FORM")
_BLOCK = 1 << 16
_SAME_SECONDS = 0.05  # two decoders may differ by the padding of a last block
_SHORTEST_OGG_GAP_SECONDS = 0.1


def survey(source: Source) -> Header | Unreadable:
    """The recording's true length, for which it is decoded; and how to seek in it."""
    try:
        with blaming_the_file():
            header = _survey(source)
    except OSError as error:
        if not is_fault_of_the_file(error):
            raise
        return Unreadable.of(error, source)
    problem = rate_problem(header.rate) if isinstance(header, Header) else None
    return Unreadable(f"{source}: {problem}") if problem else header


def claim(source: Source) -> Header | Unreadable:
    """What the header says to libsndfile. That is quick to find, and may be wrong."""
    try:
        return libsndfile.claim(source)
    except OSError as error:
        return Unreadable.of(error, source)


def _survey(source: Source) -> Header | Unreadable:
    with source.open() as window:
        start = window.at(0, 8)
    if start.startswith(_MP3 + _VOC_OR_W64):
        return _ffmpeg_first(source, start.startswith(_MP3))
    header = _libsndfile_first(source, start)
    if isinstance(header, Header) and header.ffmpeg is None and header.channels > 2:
        return header._replace(downmix=_downmix_for_libsndfile(source, start, header.channels))
    return header


def _downmix_for_libsndfile(source: Source, start: bytes, channels: int) -> Weights | None:
    from asr_core.audio import downmix, ffmpeg

    layout = ffmpeg.stated_layout(source) if start.startswith((*_IN_FFMPEGS_ORDER, _OGG)) else None
    if layout is None:
        return None
    if start.startswith(_OGG):
        weights = downmix.weights_in_vorbis_order(layout)
    else:
        weights = downmix.weights_of(layout)
    return weights if weights and len(weights) == channels else None


def _has_unnoticed_gaps(source: Source, start: bytes, claim: Header) -> bool:
    """Whether this is an Ogg file that lacks packets, and too long for libsndfile to notice."""
    if not start.startswith(_OGG) or libsndfile.notices_gaps(claim):
        return False
    from asr_core.audio import ffmpeg

    return ffmpeg.seconds_of_gaps(source) > _SHORTEST_OGG_GAP_SECONDS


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


def _libsndfile_first(source: Source, start: bytes) -> Header | Unreadable:
    claim = libsndfile.claim(source)
    has_gaps = isinstance(claim, Header) and _has_unnoticed_gaps(source, start, claim)
    if isinstance(claim, Header) and not has_gaps:
        confirmed = libsndfile.confirm(source, claim)
        if confirmed:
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
    states_its_length = start.startswith((b"fLaC", _OGG))
    seconds = header.decoded_frames / header.rate
    if states_its_length and not damage and seconds < claim.seconds - _SAME_SECONDS:
        reason = f"cut short or damaged, with {seconds:.2f} of {claim.seconds:.2f} s"
        damage = Damage(header.frames, reason)
    if damage:
        return header._replace(damage=damage)
    is_alike = abs(header.seconds - claim.seconds) < _SAME_SECONDS and libsndfile.can_seek(source)
    if has_gaps or not is_alike or libsndfile.count(source) != claim.frames:
        return header
    # One file may be read by both only if they agree, also on the order of its channels.
    if claim[:3] == header[:3] and header.channels <= 2:
        return header._replace(libsndfile=True)
    return claim


def load_ffmpeg() -> None:
    """Before a memory cap is set, under which loading it could fail like a bad file."""
    importlib.import_module("asr_core.audio.ffmpeg")


def read(
    source: Source, route: Route | None, rate: int, channels: int, first: int, count: int
) -> Samples:
    """(channels, count), by a route from the `Header`. A file that has changed may give fewer."""
    with blaming_the_file():
        if route is None:
            return libsndfile.read(source, first, count)
        from asr_core.audio import ffmpeg, frames

        edits = [Edit(*each) for each in route["edits"]]
        start = decoded_sample(edits, first)
        size = decoded_sample(edits, first + count) - start
        with closing(ffmpeg.follow(source, route, rate, channels)) as decoded:
            stretch = frames.stretch_of(decoded, channels, start, size)
        return edited_stretch(stretch, edits, first, count) if edits else stretch


def blocks(source: Source, header: Header) -> Iterator[Samples]:
    """Yield all of a recording, as (channels, time), in bounded memory. It fails with OSError."""
    with blaming_the_file():
        if header.ffmpeg is None:
            yield from libsndfile.blocks(source)
            return
        from asr_core.audio import ffmpeg, frames

        route = Route(parts=header.ffmpeg.parts, sample=0, marks=[], edits=[])
        with closing(ffmpeg.follow(source, route, header.rate, header.channels)) as decoded:
            track = frames.blocks_of(decoded, header.channels, _BLOCK)
            yield from edited_blocks(track, deque(header.ffmpeg.edits))
