"""Decoding a container as a player does, by its timestamps and its video track."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import av
from av.stream import Disposition

from asr_core.audio.clock import Clock, Timing
from asr_core.audio.ffmpeg import Decoder, Packet
from asr_core.audio.frames import Frame

MAX_LOST_SECONDS = 0.2  # A tag or a joint may cost a packet, which is neither damage nor a gap.
JUMP_WARNING = "its timestamps jump or start again. Times run on across that."
# These store when each packet is due. For other formats FFmpeg makes the timestamps up.
_WITH_TIMESTAMPS = {"mov", "matroska", "mpegts", "mpeg", "flv", "live_flv", "ogg", "asf", "nut"}
_WITH_TIMESTAMPS |= {"mxf", "wtv", "flac"}
_WITH_START_TIME = "avi"  # It stores only when each track begins.
_BROADCAST = ("mpegts", "mpeg")  # Their timestamps jump wherever a sender switches its source.
_MAX_GAP_SECONDS = 3600.0
_MAX_BROADCAST_GAP_SECONDS = 60.0
_SAMPLES = attrgetter("samples")


def play(decoder: Decoder, clock: Clock) -> Iterator[tuple[Packet, list[Frame]]]:
    """Yield each packet of `decoder` with its frames, after telling `clock` when it is due."""
    clock.start_part(_read_timing(decoder), continues=decoder.format == "mpegts")
    time_base = float(decoder.stream.time_base) if decoder.stream else 0.0
    has_timestamps = _has_timestamps(decoder)
    has_start_time = decoder.format == _WITH_START_TIME
    if has_timestamps or has_start_time:
        packets = _demux_with_video(decoder, clock)
    else:
        packets = decoder.packets()
    start = 0.0
    samples = 0
    first_pts = None
    for packet in packets:
        if first_pts is None:
            first_pts = packet.pts
        frames = decoder.decode(packet)
        if frames:
            if has_start_time and not samples:
                # Vorbis gives no samples for its first packet, and FFmpeg makes up the timestamp
                # of the second from the size of the first, which can be a second too late.
                is_vorbis = decoder.stream.codec_context.name == "vorbis"
                pts = first_pts if is_vorbis else decoder.pts
                start = (pts or 0) * time_base
            if has_timestamps:
                timestamp = None if decoder.pts is None else decoder.pts * time_base
            else:
                lost = decoder.lost_seconds if decoder.lost_seconds > MAX_LOST_SECONDS else 0.0
                timestamp = start + samples / decoder.rate + lost
            count = sum(map(_SAMPLES, frames))
            clock.add_audio(timestamp, count, decoder.rate)
            samples += count
        yield packet, frames


def _demux_with_video(decoder: Decoder, clock: Clock) -> Iterator[Packet]:
    """Yield what `Decoder.packets` does, and tell `clock` of the video's packets on the way."""
    videos: list[Any] = list(decoder.container.streams.video)
    video = next((x for x in videos if not x.disposition & Disposition.attached_pic), None)
    time_base = float(video.time_base or 0) if video else 0.0
    video_index = video.index if video else None
    for packet in decoder.demux([each for each in (decoder.stream, video) if each]):
        if packet.stream_index != video_index:
            yield packet
            continue
        ticks = packet.dts if packet.pts is None else packet.pts
        if ticks is not None and not packet.is_discard:
            clock.add_video(ticks * time_base, (packet.duration or 0) * time_base)
    if decoder.stream:
        yield av.Packet()


def _has_timestamps(decoder: Decoder) -> bool:
    if decoder.format in ("asf", "wtv") and decoder.stream.codec_context.name == "flac":
        return False  # FFmpeg gives these packets the timestamps of later ones.
    return decoder.format in _WITH_TIMESTAMPS


def _read_timing(decoder: Decoder) -> Timing:
    if not _has_timestamps(decoder):
        return Timing(0.0, _MAX_GAP_SECONDS)
    container = decoder.container
    start_time: int | None = container.start_time
    start = None if start_time is None else start_time / av.time_base
    if decoder.format in _BROADCAST:
        return Timing(start, _MAX_BROADCAST_GAP_SECONDS)
    end = math.inf
    # Where the track has a duration too, FFmpeg may have guessed both from the bit rate.
    if decoder.format == "matroska" and container.duration and not decoder.stream.duration:
        end = max(0.0, start or 0.0) + container.duration / av.time_base
    is_audio_only = len(container.streams) == 1  # It begins with its first sample.
    return Timing(None if is_audio_only else start, _MAX_GAP_SECONDS, end)
