"""Decoding a recording once with FFmpeg, for its true length and for points to seek to.

Seek points count decoded samples. The edits that put those on the player's clock are found here
too.
"""

import logging
import math
import re
import zlib
from array import array
from typing import NamedTuple

import numpy as np

from asr_core.audio import ffmpeg, playback
from asr_core.audio.clock import Clock
from asr_core.audio.edits import to_player_time
from asr_core.audio.frames import Frame, to_samples
from asr_core.audio.header import Damage, Header, Index, SeekPoint, Undecodable, Unreadable
from asr_core.audio.samples import Samples, Weights
from asr_core.audio.source import Source, Span, find_parts

log = logging.getLogger(__name__)
LONG_SECONDS = 30  # A shorter recording is decoded from its start.
_SEEK_POINT_SECONDS = 0.2
_MAX_MISSING_SECONDS = 0.5
# These never recover from a start in the middle of a stream.
_UNSEEKABLE_CODECS = re.compile("dpcm(?!_ima_wav|_ms)|real_144")
_EXCERPT_SAMPLES = 512
_POINTS_PER_EXCERPT = 150  # The loudest of so many seek points may be used to test seeking.


class _Excerpt(NamedTuple):
    """The first samples after a seek point, as they are decoded without seeking."""

    loudness: float
    sample: int
    samples: Samples


def build_index(source: Source) -> tuple[Header, float | None] | Unreadable:
    """Decode `source`, and return its header and the seconds that its last part states, if any."""
    builder = _IndexBuilder()
    with source.open() as file:
        parts = find_parts(file)
    problem = "Format not recognised, or it has no samples"  # FFmpeg also goes by the suffix.
    for span in parts:
        part = Source(source.path, span)
        try:
            with ffmpeg.open_source(part, builder.rate, builder.channels) as decoder:
                builder.add_part(span, decoder)
        except Undecodable as error:
            problem = str(error)
            builder.note_damage(f"a part of it cannot be decoded: {error}")
    if not builder.frames:
        return Unreadable(f"{source}: {problem}")
    builder.clock.finish()
    if builder.clock.jumps:
        log.warning(f"{source}: {playback.JUMP_WARNING}")
    header = builder.header()
    if header.seconds > LONG_SECONDS and not _seeks_correctly(source, builder):
        log.info(f"{source} can only be decoded from its start, so its segments are slow to read.")
        header = builder.header(with_seek_points=False)
    return header, builder.stated_seconds


class _IndexBuilder:
    """The length, the seek points and the damage of the parts that have been decoded so far."""

    def __init__(self) -> None:
        self.frames = 0
        self.rate = 0
        self.channels = 0
        self.clock = Clock()
        self.stated_seconds: float | None = None
        self.excerpts: dict[int, _Excerpt] = {}
        self._parts: list[Span] = []
        self._starts: list[int] = []
        self._seek_points = array("q")
        self._damage: Damage | None = None
        self._downmix: Weights | None = None

    def add_part(self, span: Span, decoder: ffmpeg.Decoder) -> None:
        """Decode the part at `span` to its end."""
        if decoder.stream is None:
            for _ in playback.play(decoder, self.clock):  # Its video still takes time.
                pass
            return
        start = self.frames
        next_point = 0.0
        last_position = None
        first_loss = None
        self._parts.append(span)
        self._starts.append(start)
        codec = decoder.stream.codec_context.name
        last_packet = None
        is_float = codec.startswith("pcm_f")
        if _UNSEEKABLE_CODECS.search(codec):
            next_point = math.inf
        for number, (packet, frames) in enumerate(playback.play(decoder, self.clock)):
            if frames and not self.rate:
                self.rate = decoder.rate
                self.channels = decoder.channels
                self._downmix = decoder.downmix
            # Packets may share a position, as those of an Ogg page do.
            if frames and self.frames >= next_point and packet.pos not in (None, last_position):
                time = packet.dts or packet.pts or 0
                point = SeekPoint(self.frames, number, packet.pos, time, zlib.crc32(packet))
                self._add_seek_point(point, _take_excerpt(frames, decoder))
                next_point = self.frames + _SEEK_POINT_SECONDS * decoder.rate
            last_position = packet.pos
            if packet.size:
                last_packet = packet
            if decoder.lost_seconds and first_loss is None:
                first_loss = self.frames
            for frame in frames:
                if is_float and not np.isfinite(to_samples(frame, decoder.channels)).all():
                    self.note_damage("it has samples that are not finite")
                self.frames += frame.samples
        stated = _read_stated_seconds(decoder)
        self.stated_seconds = stated
        seconds = (self.frames - start) / max(1, self.rate)
        seems_short = stated is not None and seconds < stated - _MAX_MISSING_SECONDS
        if decoder.lost_seconds > playback.MAX_LOST_SECONDS:
            self.note_damage(f"{decoder.lost_seconds:.2f} s of it cannot be decoded", first_loss)
        elif decoder.failure:
            self.note_damage(f"its end cannot be read ({decoder.failure})")
        elif (
            stated
            and seems_short
            and (last_packet is None or _ends_early(decoder, last_packet, stated, span[1]))
        ):
            self.note_damage(f"cut short, at {seconds:.2f} of {stated:.2f} s")

    def note_damage(self, reason: str, sample: int | None = None) -> None:
        """Record the first damage, at the decoded `sample` or else at the current position."""
        if self._damage is None:
            self._damage = Damage(self.frames if sample is None else sample, reason)

    def header(self, *, with_seek_points: bool = True) -> Header:
        """Return the header of the recording, with its length on the player's clock."""
        edits = list(self.clock.edits)
        frames = self.frames + sum(edit.size for edit in edits)
        index = self.index(with_seek_points=with_seek_points)._replace(edits=edits)
        damage = self._damage
        if damage:
            damage = damage._replace(sample=to_player_time(edits, damage.sample))
        return Header(frames, self.rate, self.channels, index, False, damage, self._downmix)

    def index(self, *, with_seek_points: bool = True) -> Index:
        """Return the index of the decoded samples, without edits."""
        points = np.array(self._seek_points, np.int64).reshape(-1, len(SeekPoint._fields))
        if not with_seek_points or self.frames <= LONG_SECONDS * self.rate:
            points = points[:0].copy()
        return Index(self._parts, self._starts, points, [])

    def _add_seek_point(self, point: SeekPoint, excerpt: Samples) -> None:
        group = len(self._seek_points) // len(point) // _POINTS_PER_EXCERPT
        loudness = float(np.abs(excerpt).sum())
        loudest = self.excerpts[group].loudness if group in self.excerpts else 0
        if loudness > loudest:
            self.excerpts[group] = _Excerpt(loudness, point.sample, excerpt)
        self._seek_points.extend(point)


def _take_excerpt(frames: list[Frame], decoder: ffmpeg.Decoder) -> Samples:
    return to_samples(frames[0], decoder.channels)[:, :_EXCERPT_SAMPLES].copy()


def _read_stated_seconds(decoder: ffmpeg.Decoder) -> float | None:
    """Return the duration if the file states it, and not if FFmpeg guesses it by the bit rate."""
    container = decoder.container
    stream = decoder.stream
    name = decoder.format
    has_xing_tag = name == "mp3" and bool(stream.start_time)
    if stream.duration and (has_xing_tag or name in ("mov", "flac")):
        return float(stream.duration * stream.time_base)
    if container.duration and name == "matroska" and len(container.streams) == 1:
        return (container.duration - (container.start_time or 0)) / 1e6
    return None


def _ends_early(
    decoder: ffmpeg.Decoder, last_packet: ffmpeg.Packet, stated: float, size: int
) -> bool:
    """Judge by the time of the last packet, since a recording may have pauses without samples."""
    stream = decoder.stream
    if decoder.container.format.name == "mp3" and stated * stream.bit_rate / 8 < 1.02 * size:
        return False  # Files have been joined, and FFmpeg has guessed the length.
    ticks = (last_packet.pts or 0) + (last_packet.duration or 0) - (stream.start_time or 0)
    return bool(ticks * stream.time_base < stated - _MAX_MISSING_SECONDS)


def _seeks_correctly(source: Source, builder: _IndexBuilder) -> bool:
    """Try seeking in a few places, since not every container finds a packet again."""
    header = Header(builder.frames, builder.rate, builder.channels, builder.index(), False)
    excerpts = list(builder.excerpts.values())
    stride = 1 + len(excerpts) // 3
    for _, sample, expected in excerpts[::-stride]:
        route = header.find_route(sample, 1)
        if not route or not route["marks"]:
            continue
        start, target = route["marks"]
        part = Source(source.path, route["parts"][0])
        with ffmpeg.open_source(part, header.rate, header.channels, start) as decoder:
            packets = ffmpeg.warm_up(decoder, start, target)
            packet = None if packets is None else next(packets, None)
            frames = [] if packet is None else decoder.decode(packet)
        if not frames:
            return False
        found = _take_excerpt(frames, decoder)
        if found.shape != expected.shape:
            return False
        # The two need not be equal, since AAC and others fill some bands with random noise.
        if np.square(found - expected).sum() > 0.05 * np.square(expected).sum():
            return False
    return True
