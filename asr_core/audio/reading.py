"""Choosing the decoder for a recording, and reading it.

PyAV is imported where it is needed, so that mono and stereo WAV or FLAC files never load FFmpeg.
"""

import importlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing

from asr_core.audio import libsndfile, ogg
from asr_core.audio.edits import Edit, apply_edits, apply_edits_to_blocks, to_decoded_sample
from asr_core.audio.header import (
    Damage,
    Header,
    Route,
    Unreadable,
    as_file_errors,
    describe_bad_rate,
    is_file_error,
)
from asr_core.audio.samples import Samples, Weights
from asr_core.audio.source import Source

# The signatures of formats that libsndfile may misread without an error: MP3, VOC and Wave64.
_MP3 = (b"ID3", b"\xff")
_VOC_OR_W64 = (b"Creative", b"riff")
_OGG = ogg.SIGNATURE
# In these formats libsndfile and FFmpeg give the channels in the same order.
_IN_FFMPEGS_ORDER = (b"RIFF", b"RF64", b"fLaC", b"FORM")
_BLOCK = 1 << 16
_LENGTH_TOLERANCE_SECONDS = 0.05  # Two decoders may differ by the padding of a last block.
_MIN_OGG_GAP_SECONDS = 0.1


def scan(source: Source) -> Header | Unreadable:
    """Decode `source` to find its true length, any damage, and how to seek in it."""
    try:
        with as_file_errors():
            header = _survey(source)
    except OSError as error:
        if not is_file_error(error):
            raise
        return Unreadable.from_error(error, source)
    problem = describe_bad_rate(header.rate) if isinstance(header, Header) else None
    return Unreadable(f"{source}: {problem}") if problem else header


def read_header(source: Source) -> Header | Unreadable:
    """Return what libsndfile reads in the header of `source`. That is quick, and may be wrong."""
    try:
        return libsndfile.read_header(source)
    except OSError as error:
        return Unreadable.from_error(error, source)


def _survey(source: Source) -> Header | Unreadable:
    with source.open() as file:
        start = file.read_at(0, 8)
    if start.startswith(_MP3 + _VOC_OR_W64):
        return _try_ffmpeg_first(source, start.startswith(_MP3))
    header = _try_libsndfile_first(source, start)
    if isinstance(header, Header) and header.ffmpeg is None and header.channels > 2:
        return header._replace(downmix=_downmix_for_libsndfile(source, start, header.channels))
    return header


def _downmix_for_libsndfile(source: Source, start: bytes, channels: int) -> Weights | None:
    from asr_core.audio import downmix, ffmpeg

    if not start.startswith((*_IN_FFMPEGS_ORDER, _OGG)):
        return None
    layout = ffmpeg.read_layout(source)
    if layout is None:
        return None
    if start.startswith(_OGG):
        weights = downmix.compute_vorbis_weights(layout)
    else:
        weights = downmix.compute_weights(layout)
    return weights if weights and len(weights) == channels else None


def _has_unnoticed_gaps(source: Source, start: bytes, stated: Header) -> bool:
    """Return whether this Ogg file lacks packets, and is too long for libsndfile to notice."""
    if not start.startswith(_OGG) or libsndfile.detects_gaps(stated):
        return False
    from asr_core.audio import ffmpeg

    return ffmpeg.measure_gaps(source) > _MIN_OGG_GAP_SECONDS


def _try_ffmpeg_first(source: Source, is_mp3: bool) -> Header | Unreadable:
    """Ask libsndfile last, since it prints complaints about files that it misreads."""
    from asr_core.audio import indexing

    found = indexing.build_index(source)
    if isinstance(found, Unreadable):
        return found
    header, stated_seconds = found
    if not is_mp3 or header.damage:
        return header
    if stated_seconds and abs(stated_seconds - header.seconds) > 1e-3:
        return header
    stated = libsndfile.read_header(source)
    return header._replace(libsndfile=isinstance(stated, Header) and _agree(stated, header))


def _try_libsndfile_first(source: Source, start: bytes) -> Header | Unreadable:
    stated = libsndfile.read_header(source)
    has_gaps = isinstance(stated, Header) and _has_unnoticed_gaps(source, start, stated)
    if isinstance(stated, Header) and not has_gaps:
        verified = libsndfile.verify(source, stated)
        if verified:
            return verified
    from asr_core.audio import indexing

    found = indexing.build_index(source)
    if isinstance(found, Unreadable):
        if isinstance(stated, Header) and libsndfile.count_samples(source) == stated.frames:
            return stated
        return found
    header = found[0]
    if isinstance(stated, Unreadable):
        return header
    damage = header.damage or stated.damage
    states_its_length = start.startswith((b"fLaC", _OGG))
    seconds = header.decoded_frames / header.rate
    if states_its_length and not damage and seconds < stated.seconds - _LENGTH_TOLERANCE_SECONDS:
        reason = f"cut short or damaged, with {seconds:.2f} of {stated.seconds:.2f} s"
        damage = Damage(header.frames, reason)
    if damage:
        return header._replace(damage=damage)
    has_same_length = abs(header.seconds - stated.seconds) < _LENGTH_TOLERANCE_SECONDS
    is_usable = has_same_length and libsndfile.can_seek(source)
    if has_gaps or not is_usable or libsndfile.count_samples(source) != stated.frames:
        return header
    # One file may be read by both only if they agree, also on the order of its channels.
    if _agree(stated, header) and header.channels <= 2:
        return header._replace(libsndfile=True)
    return stated


def _agree(first: Header, second: Header) -> bool:
    """Return whether two headers have the same length, rate and number of channels."""
    return first[:3] == second[:3]


def load_ffmpeg() -> None:
    """Import PyAV before a memory cap is set, under which that could fail like a bad file."""
    importlib.import_module("asr_core.audio.ffmpeg")


def read(
    source: Source, route: Route | None, rate: int, channels: int, first: int, count: int
) -> Samples:
    """Return a range of a recording as (channels, count). A file that has changed may give fewer.

    Args:
        source: The recording.
        route: What the recording's `Header` gives for this range. With None, libsndfile reads it.
        rate: The recording's sampling rate in Hz.
        channels: The recording's number of channels.
        first: The start of the range, in samples on the player's clock.
        count: The length of the range, in samples.

    Raises:
        OSError: The file cannot be read or decoded.
    """
    with as_file_errors():
        if route is None:
            return libsndfile.read(source, first, count)
        from asr_core.audio import ffmpeg, frames

        edits = [Edit(*each) for each in route["edits"]]
        start = to_decoded_sample(edits, first)
        size = to_decoded_sample(edits, first + count) - start
        with closing(ffmpeg.decode_route(source, route, rate, channels)) as decoded:
            samples = frames.collect_range(decoded, channels, start, size)
        return apply_edits(samples, edits, first, count) if edits else samples


def read_blocks(source: Source, header: Header) -> Iterator[Samples]:
    """Yield all of `source`, which has `header`, in blocks of (channels, time).

    The memory that this takes is bounded. A file that cannot be read or decoded raises OSError.
    """
    with as_file_errors():
        if header.ffmpeg is None:
            yield from libsndfile.read_blocks(source)
            return
        from asr_core.audio import ffmpeg, frames

        route = Route(parts=header.ffmpeg.parts, sample=0, marks=[], edits=[])
        with closing(ffmpeg.decode_route(source, route, header.rate, header.channels)) as decoded:
            track = frames.group_into_blocks(decoded, header.channels, _BLOCK)
            yield from apply_edits_to_blocks(track, deque(header.ffmpeg.edits))
