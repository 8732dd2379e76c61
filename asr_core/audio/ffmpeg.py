"""Decoding with FFmpeg, through PyAV: one part of a recording, from its start or from a mark."""

import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, pairwise
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from asr_core.audio import matroska
from asr_core.audio.downmix import weights_of
from asr_core.audio.frames import Frame
from asr_core.audio.header import Mark, Route, Undecodable
from asr_core.audio.samples import Weights
from asr_core.audio.source import Source, Span, outruns_its_header

# Telephone audio without a header, for which FFmpeg would assume 44.1 kHz.
_RAW = {".al": "alaw", ".alaw": "alaw", ".ul": "mulaw", ".ulaw": "mulaw", ".mulaw": "mulaw"}
_STEPS_BACK = (0, 1 << 13, 1 << 16, 1 << 19, 1 << 22)  # bytes
# In these, and in streams without a container, a seek by time may read all that comes before.
_MAY_LACK_AN_INDEX = ("ogg", "mpeg", "flv")
_LONGEST_AMR_PACKET_SECONDS = 1.0
_VORBIS_SLACK_SAMPLES = 2048
_WITHOUT_A_LIST_OF_TRACKS = ("flv", "live_flv", "mpeg")
LONGEST_PROBE_BYTES = 128 << 20  # FFmpeg holds all that it reads in its search for a track.
_ROOM_BYTES = 8 << 20
_AMPLE_ROOM_BYTES = 256 << 20
_ENDS_OF_THE_PACKETS = (av.InvalidDataError, av.EOFError, av.PatchWelcomeError)
Packet = Any


class Decoder:
    """Gives the frames of each packet, at one rate whatever it holds."""

    def __init__(
        self, container: InputContainer, rate: int, channels: int, gap: Span | None
    ) -> None:
        self.container = container
        self.format = container.format.name.partition(",")[0]
        self.stream = _sound_track(container)
        self.rate = rate
        self.channels = channels
        self.downmix: Weights | None = None
        self.lost_seconds = 0.0
        self.failure: str | None = None  # why the packets have ended before the file
        self._gap = gap
        self.pts: int | None = None  # of the first frame that the last packet has given
        self._resampler: av.AudioResampler | None = None
        self._resampled_from: tuple[int, str, str] | None = None
        if self.stream is None:
            if self.format == "mpegts":  # Another part of the broadcast may have sound.
                return
            raise Undecodable("Format not recognised, or it has no audio")
        self._codec = self.stream.codec_context
        self._codec.thread_count = 1
        if self._codec.name == "flac":  # else a damaged frame is a burst of noise
            self._codec.options = {"err_detect": "crccheck+explode"}

    def packets(self) -> Iterator[Packet]:
        """Up to the first that cannot be read, and then an empty one, which drains the codec."""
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
            if not isinstance(error, _ENDS_OF_THE_PACKETS):
                self.failure = error.strerror

    def packets_from(self, mark: Mark) -> Iterator[Packet] | None:
        """Containers differ in how they can seek, so the packet is known by its bytes."""
        if self._gap:
            return self._up_to(mark.position - self._gap[1], mark.checksum)
        form, second = self.container.format, round(1 / self.stream.time_base)
        ways: list[tuple[int, Any]] = []
        if Flags.generic_index in Flags(form.flags) or form.name.startswith(_MAY_LACK_AN_INDEX):
            by_bytes = {"unsupported_byte_offset": True}
            ways += [(max(0, mark.position - back), by_bytes) for back in _STEPS_BACK]
        ways += [(mark.time - back, {"stream": self.stream}) for back in (0, second)]
        for target, how in ways:
            try:
                self.container.seek(target, **how)
                if packets := self._up_to(mark.position, mark.checksum):
                    return packets
            except av.FFmpegError as error:
                _raise_if_out_of_memory(error)
        return None

    def _up_to(self, position: int, checksum: int) -> Iterator[Packet] | None:
        for packet in (packets := self.packets()):
            if packet.pos == position and zlib.crc32(packet) == checksum:
                return chain([packet], packets)
            if (packet.pos or 0) > position:
                break
        return None

    def decode(self, packet: Packet) -> list[Frame]:
        try:
            frames: list[Frame] = self._codec.decode(packet if packet.size else None)
        except av.FFmpegError as error:  # players go on too
            _raise_if_out_of_memory(error)
            seconds = float((packet.duration or 0) * self.stream.time_base)
            if not self._codec.name.startswith("amr"):
                self.lost_seconds += seconds
                return []
            # A phone marks its pauses with frames that FFmpeg does not know, and would drop.
            frames = [_silence(min(seconds, _LONGEST_AMR_PACKET_SECONDS), self._codec.rate)]
        self.pts = frames[0].pts if frames else None
        if frames and not self.rate:
            self.rate = frames[0].rate
            self.channels = frames[0].layout.nb_channels
            self.downmix = weights_of(frames[0].layout.name)
        if self._resampler or (frames and frames[-1].rate != self.rate):
            frames = list(self._resampled(frames if packet.size else [*frames, None]))
        return frames

    def _resampled(self, frames: list[Frame]) -> Iterator[Frame]:
        for frame in frames:
            kind = frame and (frame.rate, frame.format.name, frame.layout.name)
            if kind != self._resampled_from:
                yield from self._resampler.resample(None) if self._resampler else ()
                self._resampled_from, self._resampler = kind, None
                if frame and frame.rate != self.rate:
                    self._resampler = av.AudioResampler("fltp", rate=self.rate)
            if frame:
                frame.pts = None
                yield from self._resampler.resample(frame) if self._resampler else [frame]


def _sound_track(container: InputContainer) -> Any:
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
    """FFmpeg also reports a lack of memory when a damaged file asks for an absurd amount."""
    if isinstance(error, MemoryError):
        try:
            np.empty(_AMPLE_ROOM_BYTES, np.uint8)
        except MemoryError:
            raise MemoryError(str(error)) from error  # lhotse could not pass PyAV's class on.


def _silence(seconds: float, rate: int) -> Frame:
    zeros = np.zeros((1, max(1, round(seconds * rate))), np.float32)
    frame = av.AudioFrame.from_ndarray(zeros, "fltp", "mono")
    frame.rate = rate
    return frame


@contextmanager
def opened(
    source: Source, rate: int = 0, channels: int = 0, start: Mark | None = None
) -> Iterator[Decoder]:
    """Without a `rate`, that and the channels are those of the first samples.

    With a `start`, the decoder can only give the packets from there.
    """
    np.empty(_ROOM_BYTES, np.uint8)  # where PyAV and FFmpeg run out of memory, they may crash
    with source.open() as window:
        if gap := start and matroska.clusters_before(window, start.position):
            window.leave_out(gap)
        window.name = source.path.name  # type: ignore[attr-defined]  # some formats have no header
        options = {"ignore_length": str(+outruns_its_header(window))}
        if raw := _RAW.get(source.path.suffix.lower()):
            options["sample_rate"] = "8000"
        with decoder_of(window, raw, options, rate, channels, gap or None) as decoder:
            yield decoder


@contextmanager
def decoder_of(
    file: Any,
    form: str | None,
    options: dict[str, str],
    rate: int = 0,
    channels: int = 0,
    gap: Span | None = None,
) -> Iterator[Decoder]:
    # A playlist must not make FFmpeg open other files, or addresses.
    options = options | {"protocol_whitelist": "none"}
    options["resync_size"] = str(2**31 - 1)  # A transport stream goes on after any hole.
    try:
        with _open_container(file, form, options) as container:
            yield Decoder(container, rate, channels, gap)
    except av.FFmpegError as error:
        _raise_if_out_of_memory(error)
        raise Undecodable(f"Format not recognised, or damaged ({error.strerror})") from None


def _open_container(file: Any, form: str | None, options: dict[str, str]) -> InputContainer:
    # PyAV's `options` would go to each track too, and it crashes if it then finds more tracks.
    open_with = partial(av.open, file, "r", form, metadata_errors="ignore")
    container: InputContainer = open_with(container_options=options)
    may_gain_sound = container.format.name in _WITHOUT_A_LIST_OF_TRACKS
    if container.streams.audio or not (may_gain_sound and file.seekable()):
        return container
    container.close()
    file.seek(0)
    further = {"probesize": str(LONGEST_PROBE_BYTES), "analyzeduration": str(3600 * av.time_base)}
    return open_with(container_options=options | further)


def stated_layout(source: Source) -> str | None:
    """Return the name of the channel layout in a file's header; None if FFmpeg cannot open it."""
    try:
        with opened(source) as decoder:
            return str(decoder.stream.codec_context.layout.name)
    except Undecodable:
        return None


def seconds_of_gaps(source: Source) -> float:
    """Add up the gaps between packets, without decoding; 0 if FFmpeg cannot open the file."""
    with suppress(Undecodable), opened(source) as decoder:
        tick = float(decoder.stream.time_base)
        # FFmpeg misjudges the duration of a Vorbis packet where the size of the blocks changes.
        slack = _VORBIS_SLACK_SAMPLES if decoder.stream.codec_context.name == "vorbis" else 0
        packets = (packet for packet in decoder.packets() if packet.pts is not None)
        steps = (b.pts - a.pts - (a.duration or 0) for a, b in pairwise(packets))
        return tick * sum(step for step in steps if abs(step) > slack)
    return 0.0


def follow(
    source: Source, route: Route, rate: int, channels: int
) -> Generator[tuple[int, Frame], None, None]:
    """Yield the frames up to the end of the route's parts, each with its first decoded sample."""
    sample, marks = route["sample"], [Mark(*each) for each in route["marks"]]
    for span in route["parts"]:
        # If the marks cannot be found, the part is decoded from its start.
        for way in [marks, []] if marks else [[]]:
            with opened(Source(source.path, span), rate, channels, *way[:1]) as decoder:
                if (packets := warmed_up(decoder, *way) if way else decoder.packets()) is None:
                    continue
                sample = way[1].sample if way else sample
                for packet in packets:
                    for frame in decoder.decode(packet):
                        yield sample, frame
                        sample += frame.samples
            break
        marks = []


def warmed_up(decoder: Decoder, start: Mark, right: Mark) -> Iterator[Packet] | None:
    """The packets from `right`. They are counted, as some give nothing in a decoder's warm-up."""
    if (packets := decoder.packets_from(start)) is not None:
        for _, packet in zip(range(start.number, right.number), packets, strict=False):
            decoder.decode(packet)
    return packets
