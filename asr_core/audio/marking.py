"""Decoding a recording once with FFmpeg, for its true length and for marks to seek by.

Marks count decoded samples. The edits that put those on the player's clock are found here too.
"""

import logging
import math
import re
import zlib
from array import array

import numpy as np

from asr_core.audio import ffmpeg, playback
from asr_core.audio.clock import Clock
from asr_core.audio.edits import played_time
from asr_core.audio.frames import Frame, samples_of
from asr_core.audio.header import Damage, Header, Index, Mark, Undecodable, Unreadable
from asr_core.audio.samples import Samples, Weights
from asr_core.audio.source import Source, Span, joined_parts

log = logging.getLogger(__name__)
LONG_SECONDS = 30  # a shorter recording is decoded from its start
_MARK_SECONDS = 0.2
_MOST_MISSING_SECONDS = 0.5
_NEVER_RECOVER = re.compile("dpcm(?!_ima_wav|_ms)|real_144")  # from a start in the middle
_EXCERPT = 512
_TRIAL_MARKS = 150  # the loudest of so many is a candidate for the trial


def survey(source: Source) -> tuple[Header, float | None] | Unreadable:
    """The recording as it decodes, and the seconds that its last part says it has, if any."""
    found = _Findings()
    with source.open() as window:
        parts = joined_parts(window)
    problem = "Format not recognised, or it has no samples"  # FFmpeg also goes by the suffix.
    for span in parts:
        try:
            with ffmpeg.opened(Source(source.path, span), found.rate, found.channels) as decoder:
                found.add(span, decoder)
        except Undecodable as error:
            problem = str(error)
            found.note_damage(f"a part of it cannot be decoded: {error}")
    if not found.frames:
        return Unreadable(f"{source}: {problem}")
    found.clock.finish()
    if found.clock.jumps:
        log.warning(f"{source}: {playback.JUMP_WARNING}")
    header = found.header()
    if header.seconds > LONG_SECONDS and not _seeks_rightly(source, found):
        log.info(f"{source} can only be decoded from its start, so its segments are slow to read.")
        header = found.header(with_marks=False)
    return header, found.stated_seconds


class _Findings:
    def __init__(self) -> None:
        self.frames = self.rate = self.channels = 0
        self.clock = Clock()
        self.stated_seconds: float | None = None
        self.excerpts: dict[int, tuple[float, int, Samples]] = {}  # loudness, sample and samples
        self._parts: list[Span] = []
        self._starts: list[int] = []
        self._marks = array("q")
        self._damage: Damage | None = None
        self._downmix: Weights | None = None

    def add(self, span: Span, decoder: ffmpeg.Decoder) -> None:
        if decoder.stream is None:
            for _ in playback.play(decoder, self.clock):  # Its picture takes time.
                pass
            return
        start, next_mark, position, first_loss = self.frames, 0.0, None, None
        self._parts.append(span)
        self._starts.append(start)
        codec = decoder.stream.codec_context.name
        last, is_float = None, codec.startswith("pcm_f")
        if _NEVER_RECOVER.search(codec):
            next_mark = math.inf
        for number, (packet, frames) in enumerate(playback.play(decoder, self.clock)):
            if frames and not self.rate:
                self.rate = decoder.rate
                self.channels = decoder.channels
                self._downmix = decoder.downmix
            # Packets may share a position, as those of an Ogg page do.
            if frames and self.frames >= next_mark and packet.pos not in (None, position):
                time = packet.dts or packet.pts or 0
                mark = Mark(self.frames, number, packet.pos, time, zlib.crc32(packet))
                self._mark(mark, _excerpt(frames, decoder))
                next_mark = self.frames + _MARK_SECONDS * decoder.rate
            position, last = packet.pos, packet if packet.size else last
            if decoder.lost_seconds and first_loss is None:
                first_loss = self.frames
            for frame in frames:
                if is_float and not np.isfinite(samples_of(frame, decoder.channels)).all():
                    self.note_damage("it has samples that are not finite")
                self.frames += frame.samples
        self.stated_seconds = stated = _stated_seconds(decoder)
        seconds = (self.frames - start) / max(1, self.rate)
        seems_short = stated is not None and seconds < stated - _MOST_MISSING_SECONDS
        if decoder.lost_seconds > playback.MOST_LOST_SECONDS:
            self.note_damage(f"{decoder.lost_seconds:.2f} s of it cannot be decoded", first_loss)
        elif decoder.failure:
            self.note_damage(f"its end cannot be read ({decoder.failure})")
        elif (
            stated and seems_short and (last is None or _ends_early(decoder, last, stated, span[1]))
        ):
            self.note_damage(f"cut short, at {seconds:.2f} of {stated:.2f} s")

    def note_damage(self, reason: str, sample: int | None = None) -> None:
        self._damage = self._damage or Damage(self.frames if sample is None else sample, reason)

    def header(self, *, with_marks: bool = True) -> Header:
        """Return the recording on the player's clock."""
        edits = list(self.clock.edits)
        frames = self.frames + sum(edit.size for edit in edits)
        index = self.index(with_marks=with_marks)._replace(edits=edits)
        damage = self._damage
        if damage:
            damage = damage._replace(sample=played_time(edits, damage.sample))
        return Header(frames, self.rate, self.channels, index, False, damage, self._downmix)

    def index(self, *, with_marks: bool = True) -> Index:
        """Return the index of the decoded samples, without edits."""
        marks = np.array(self._marks, np.int64).reshape(-1, len(Mark._fields))
        is_worth_it = with_marks and self.frames > LONG_SECONDS * self.rate
        return Index(self._parts, self._starts, marks if is_worth_it else marks[:0].copy(), [])

    def _mark(self, mark: Mark, excerpt: Samples) -> None:
        group = len(self._marks) // len(mark) // _TRIAL_MARKS
        loudness = float(np.abs(excerpt).sum())
        if loudness > self.excerpts.get(group, (0,))[0]:
            self.excerpts[group] = loudness, mark.sample, excerpt
        self._marks.extend(mark)


def _excerpt(frames: list[Frame], decoder: ffmpeg.Decoder) -> Samples:
    return samples_of(frames[0], decoder.channels)[:, :_EXCERPT].copy()


def _stated_seconds(decoder: ffmpeg.Decoder) -> float | None:
    """Only where the file states them. FFmpeg guesses others from the bit rate."""
    container, stream = decoder.container, decoder.stream
    name = decoder.format
    has_xing_tag = name == "mp3" and bool(stream.start_time)
    if stream.duration and (has_xing_tag or name in ("mov", "flac")):
        return float(stream.duration * stream.time_base)
    if container.duration and name == "matroska" and len(container.streams) == 1:
        return (container.duration - (container.start_time or 0)) / 1e6
    return None


def _ends_early(decoder: ffmpeg.Decoder, last: ffmpeg.Packet, stated: float, size: int) -> bool:
    """By the time of the last packet, since a recording may have pauses without samples."""
    stream = decoder.stream
    if decoder.container.format.name == "mp3" and stated * stream.bit_rate / 8 < 1.02 * size:
        return False  # files have been joined, and FFmpeg has guessed
    ticks = (last.pts or 0) + (last.duration or 0) - (stream.start_time or 0)
    return bool(ticks * stream.time_base < stated - _MOST_MISSING_SECONDS)


def _seeks_rightly(source: Source, findings: _Findings) -> bool:
    """Tried in a few places, since not every container finds a packet again."""
    header = Header(findings.frames, findings.rate, findings.channels, findings.index(), False)
    candidates = list(findings.excerpts.values())
    for _, sample, expected in candidates[:: -1 - len(candidates) // 3]:
        if (route := header.route(sample, 1)) and route["marks"]:
            part = Source(source.path, route["parts"][0])
            with ffmpeg.opened(part, header.rate, header.channels, route["marks"][0]) as decoder:
                packets = ffmpeg.warmed_up(decoder, *route["marks"])
                frames = next(map(decoder.decode, packets or ()), None)
            if not frames or (found := _excerpt(frames, decoder)).shape != expected.shape:
                return False
            # Not equality: AAC and others fill some bands with random noise.
            if np.square(found - expected).sum() > 0.05 * np.square(expected).sum():
                return False
    return True
