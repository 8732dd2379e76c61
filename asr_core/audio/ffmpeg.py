"""Decoding one part of a recording with FFmpeg (PyAV), from its start or from a seek point."""

import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from asr_core.audio import matroska
from asr_core.audio.downmix import compute_weights
from asr_core.audio.frames import Frame
from asr_core.audio.header import Route, SeekPoint, Undecodable
from asr_core.audio.samples import Weights
from asr_core.audio.source import Source, Span, is_unfinished_wav

# Telephone audio without a header, for which FFmpeg would assume 44.1 kHz.
_RAW_FORMATS = {".al": "alaw", ".alaw": "alaw", ".ul": "mulaw", ".ulaw": "mulaw", ".mulaw": "mulaw"}
_SEEK_BACK_BYTES = (0, 1 << 13, 1 << 16, 1 << 19, 1 << 22)
# In these, and in streams without a container, a seek by time may read all that comes before.
_FORMATS_THAT_MAY_LACK_INDEX = ("ogg", "mpeg", "flv")
_MAX_AMR_PACKET_SECONDS = 1.0
_VORBIS_SLACK_SAMPLES = 2048
_FORMATS_WITHOUT_TRACK_LIST = ("flv", "live_flv", "mpeg")
MAX_PROBE_BYTES = 128 << 20  # FFmpeg holds all that it reads in its search for a track.
_HEADROOM_BYTES = 8 << 20
_AMPLE_HEADROOM_BYTES = 256 << 20
_END_OF_PACKETS_ERRORS = (av.InvalidDataError, av.EOFError, av.PatchWelcomeError)
Packet = Any


class Decoder:
    """A decoder of a container's audio track, whose frames all have one sampling rate.

    Args:
        container: The open container.
        rate: The rate to which frames are resampled. With 0, it is that of the first frame.
        channels: The number of channels. If `rate` is 0, it is that of the first frame.
        skipped: The bytes that have been left out of the file, if any.

    Attributes:
        stream: The audio track. It is None for a part of a broadcast that has no sound.
        lost_seconds: The duration of the packets that could not be decoded.
        failure: The reason why the packets have ended before the file, if they have.
        pts: The timestamp of the first frame that the last packet has given.
    """

    def __init__(
        self, container: InputContainer, rate: int, channels: int, skipped: Span | None
    ) -> None:
        self.container = container
        self.format = container.format.name.partition(",")[0]
        self.stream = _choose_audio_track(container)
        self.rate = rate
        self.channels = channels
        self.downmix: Weights | None = None
        self.lost_seconds = 0.0
        self.failure: str | None = None
        self._skipped = skipped
        self.pts: int | None = None
        self._resampler: av.AudioResampler | None = None
        self._resampler_input: tuple[int, str, str] | None = None
        if self.stream is None:
            if self.format == "mpegts":  # Another part of the broadcast may have sound.
                return
            raise Undecodable("Format not recognised, or it has no audio")
        self._codec = self.stream.codec_context
        self._codec.thread_count = 1
        if self._codec.name == "flac":  # Otherwise a damaged frame is a burst of noise.
            self._codec.options = {"err_detect": "crccheck+explode"}

    def packets(self) -> Iterator[Packet]:
        """Yield the audio packets that can be read, and then an empty one to drain the codec."""
        yield from self.demux([self.stream])
        yield av.Packet()

    def demux(self, streams: list[Any]) -> Iterator[Packet]:
        """Yield the packets of `streams`, up to the first that cannot be read."""
        if not streams:  # PyAV would take that for all streams.
            return
        try:
            yield from (packet for packet in self.container.demux(streams) if packet.size)
        except IndexError:
            pass  # After the last packet, PyAV tries to flush tracks that have appeared on the way.
        except av.FFmpegError as error:
            _raise_if_out_of_memory(error)
            if not isinstance(error, _END_OF_PACKETS_ERRORS):
                self.failure = error.strerror

    def packets_from(self, point: SeekPoint) -> Iterator[Packet] | None:
        """Return the packets from `point` on, or None if it cannot be found.

        Containers differ in how they can seek, so the packet is recognised by its bytes.
        """
        if self._skipped:
            return self._skip_to(point.position - self._skipped[1], point.checksum)
        container_format = self.container.format
        has_generic_index = Flags.generic_index in Flags(container_format.flags)
        one_second = round(1 / self.stream.time_base)
        attempts: list[tuple[int, Any]] = []
        if has_generic_index or container_format.name.startswith(_FORMATS_THAT_MAY_LACK_INDEX):
            by_bytes = {"unsupported_byte_offset": True}
            attempts += [(max(0, point.position - back), by_bytes) for back in _SEEK_BACK_BYTES]
        attempts += [(point.time - back, {"stream": self.stream}) for back in (0, one_second)]
        for target, options in attempts:
            try:
                self.container.seek(target, **options)
                packets = self._skip_to(point.position, point.checksum)
                if packets is not None:
                    return packets
            except av.FFmpegError as error:
                _raise_if_out_of_memory(error)
        return None

    def _skip_to(self, position: int, checksum: int) -> Iterator[Packet] | None:
        packets = self.packets()
        for packet in packets:
            if packet.pos == position and zlib.crc32(packet) == checksum:
                return chain([packet], packets)
            if (packet.pos or 0) > position:
                break
        return None

    def decode(self, packet: Packet) -> list[Frame]:
        """Return the frames of `packet`. A damaged packet gives none, and counts as lost."""
        try:
            frames: list[Frame] = self._codec.decode(packet if packet.size else None)
        except av.FFmpegError as error:  # Decoding goes on after a bad packet, as in a player.
            _raise_if_out_of_memory(error)
            seconds = float((packet.duration or 0) * self.stream.time_base)
            if not self._codec.name.startswith("amr"):
                self.lost_seconds += seconds
                return []
            # A phone marks its pauses with frames that FFmpeg does not know, and would drop.
            frames = [_silence(min(seconds, _MAX_AMR_PACKET_SECONDS), self._codec.rate)]
        self.pts = frames[0].pts if frames else None
        if frames and not self.rate:
            self.rate = frames[0].rate
            self.channels = frames[0].layout.nb_channels
            self.downmix = compute_weights(frames[0].layout.name)
        if self._resampler or (frames and frames[-1].rate != self.rate):
            frames = list(self._resample(frames if packet.size else [*frames, None]))
        return frames

    def _resample(self, frames: list[Frame]) -> Iterator[Frame]:
        """Yield the frames at the decoder's rate. None among them flushes the resampler."""
        for frame in frames:
            kind = None if frame is None else (frame.rate, frame.format.name, frame.layout.name)
            if kind != self._resampler_input:
                if self._resampler:
                    yield from self._resampler.resample(None)
                self._resampler_input = kind
                self._resampler = None
                if frame is not None and frame.rate != self.rate:
                    self._resampler = av.AudioResampler("fltp", rate=self.rate)
            if frame is None:
                continue
            frame.pts = None
            if self._resampler:
                yield from self._resampler.resample(frame)
            else:
                yield frame


def _choose_audio_track(container: InputContainer) -> Any:
    """Return the track that FFmpeg would play, or None."""
    tracks: list[Any] = [each for each in container.streams.audio if each.codec_context]
    if not tracks:
        return None
    # FFmpeg passes over a track of which it has not yet seen a packet.
    best: Any = container.streams.best("audio")
    if best is None or best.codec_context is None:
        return tracks[0]
    if container.format.name == "mpegts" and best.start_time is not None:
        # A track that a broadcast has gained since its start may be gone again soon.
        for track in tracks:
            if (
                track.start_time is not None
                and best.start_time - track.start_time > 1 / track.time_base
            ):
                return track
    return best


def _raise_if_out_of_memory(error: av.FFmpegError) -> None:
    """Raise MemoryError if memory is really short.

    FFmpeg also reports a lack of memory when a damaged file asks for an absurd amount.
    """
    if isinstance(error, MemoryError):
        try:
            np.empty(_AMPLE_HEADROOM_BYTES, np.uint8)
        except MemoryError:
            raise MemoryError(str(error)) from error  # lhotse could not pass PyAV's class on.


def _silence(seconds: float, rate: int) -> Frame:
    zeros = np.zeros((1, max(1, round(seconds * rate))), np.float32)
    frame = av.AudioFrame.from_ndarray(zeros, "fltp", "mono")
    frame.rate = rate
    return frame


@contextmanager
def open_source(
    source: Source, rate: int = 0, channels: int = 0, start: SeekPoint | None = None
) -> Iterator[Decoder]:
    """Open a decoder for a recording, or for one of its parts.

    Args:
        source: The bytes to decode.
        rate: The rate of the frames. With 0, the rate and the channels are those of the first
            frame.
        channels: The number of channels that goes with `rate`.
        start: If this is given, the decoder can only give the packets from there on.
    """
    # PyAV and FFmpeg may crash where they run out of memory, so this fails first.
    np.empty(_HEADROOM_BYTES, np.uint8)
    with source.open() as file:
        skipped = matroska.find_skippable_clusters(file, start.position) if start else None
        if skipped:
            file.leave_out(skipped)
        # Some formats have no header, and FFmpeg knows them by the suffix.
        file.name = source.path.name  # type: ignore[attr-defined]
        options = {"ignore_length": "1" if is_unfinished_wav(file) else "0"}
        raw_format = _RAW_FORMATS.get(source.path.suffix.lower())
        if raw_format:
            options["sample_rate"] = "8000"
        with open_file(file, raw_format, options, rate, channels, skipped) as decoder:
            yield decoder


@contextmanager
def open_file(
    file: Any,
    format_name: str | None,
    options: dict[str, str],
    rate: int = 0,
    channels: int = 0,
    skipped: Span | None = None,
) -> Iterator[Decoder]:
    """Open a decoder for a file object. FFmpeg's errors are raised as `Undecodable`.

    Args:
        file: A binary file, which need not be able to seek.
        format_name: FFmpeg's name for the container, or None to detect it.
        options: The options for FFmpeg's demuxer.
        rate: The rate of the frames. With 0, the rate and the channels are those of the first
            frame.
        channels: The number of channels that goes with `rate`.
        skipped: The bytes that have been left out of `file`, if any.
    """
    # A playlist must not make FFmpeg open other files, or addresses.
    options = options | {"protocol_whitelist": "none"}
    options["resync_size"] = str(2**31 - 1)  # A transport stream goes on after any hole.
    try:
        with _open_container(file, format_name, options) as container:
            yield Decoder(container, rate, channels, skipped)
    except av.FFmpegError as error:
        _raise_if_out_of_memory(error)
        raise Undecodable(f"Format not recognised, or damaged ({error.strerror})") from None


def _open_container(file: Any, format_name: str | None, options: dict[str, str]) -> InputContainer:
    # PyAV's `options` would go to each track too, and it crashes if it then finds more tracks.
    open_with = partial(av.open, file, "r", format_name, metadata_errors="ignore")
    container: InputContainer = open_with(container_options=options)
    may_gain_audio = container.format.name in _FORMATS_WITHOUT_TRACK_LIST
    if container.streams.audio or not (may_gain_audio and file.seekable()):
        return container
    container.close()
    file.seek(0)
    longer_probe = {"probesize": str(MAX_PROBE_BYTES), "analyzeduration": str(3600 * av.time_base)}
    return open_with(container_options=options | longer_probe)


def read_layout(source: Source) -> str | None:
    """Return the channel layout that `source` states, or None if FFmpeg cannot open it."""
    try:
        with open_source(source) as decoder:
            return str(decoder.stream.codec_context.layout.name)
    except Undecodable:
        return None


def measure_gaps(source: Source) -> float:
    """Return the seconds of gaps between the packets of `source`, without decoding them.

    The result is 0 if FFmpeg cannot open the file.
    """
    with suppress(Undecodable), open_source(source) as decoder:
        time_base = float(decoder.stream.time_base)
        # FFmpeg misjudges the duration of a Vorbis packet where the size of the blocks changes.
        slack = _VORBIS_SLACK_SAMPLES if decoder.stream.codec_context.name == "vorbis" else 0
        packets = (packet for packet in decoder.packets() if packet.pts is not None)
        steps = (b.pts - a.pts - (a.duration or 0) for a, b in pairwise(packets))
        return time_base * sum(step for step in steps if abs(step) > slack)
    return 0.0


def decode_route(
    source: Source, route: Route, rate: int, channels: int
) -> Generator[tuple[int, Frame], None, None]:
    """Yield each frame up to the end of a route's parts, after the index of its first sample.

    Args:
        source: The recording.
        route: The parts to decode, and where to start in the first of them.
        rate: The recording's sampling rate in Hz.
        channels: The recording's number of channels.
    """
    sample = route["sample"]
    seek_points = [SeekPoint(*each) for each in route["marks"]]
    for span in route["parts"]:
        part = Source(source.path, span)
        with _open_part(part, rate, channels, seek_points) as (decoder, packets, target):
            if target is not None:
                sample = target.sample
            for packet in packets:
                for frame in decoder.decode(packet):
                    yield sample, frame
                    sample += frame.samples
        seek_points = []


@contextmanager
def _open_part(
    part: Source, rate: int, channels: int, seek_points: list[SeekPoint]
) -> Iterator[tuple[Decoder, Iterator[Packet], SeekPoint | None]]:
    """Yield a decoder, its packets, and the seek point at which they begin.

    If there are no seek points, or they cannot be found, the packets begin with the part.
    """
    if seek_points:
        start, target = seek_points
        with open_source(part, rate, channels, start) as decoder:
            packets = warm_up(decoder, start, target)
            if packets is not None:
                yield decoder, packets, target
                return
    with open_source(part, rate, channels) as decoder:
        yield decoder, decoder.packets(), None


def warm_up(decoder: Decoder, start: SeekPoint, target: SeekPoint) -> Iterator[Packet] | None:
    """Run `decoder` from `start` up to `target`, and return the packets from there on.

    The result is None if `start` cannot be found.
    """
    packets = decoder.packets_from(start)
    if packets is not None:
        # Packets are counted and not samples, since some give no samples during the warm-up.
        for packet in islice(packets, target.number - start.number):
            decoder.decode(packet)
    return packets
