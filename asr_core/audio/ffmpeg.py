"""Decoding with FFmpeg, through PyAV: one part of a recording, from its start or from a mark."""

import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from asr_core.audio import matroska
from asr_core.audio.frames import Frame
from asr_core.audio.header import Mark, Route
from asr_core.audio.source import Source, Span, outruns_its_header

# Telephone audio without a header, for which FFmpeg would assume 44.1 kHz.
_RAW = {".al": "alaw", ".alaw": "alaw", ".ul": "mulaw", ".ulaw": "mulaw", ".mulaw": "mulaw"}
_STEPS_BACK = (0, 1 << 13, 1 << 16, 1 << 19, 1 << 22)  # bytes
# In these, and in streams without a container, a seek by time may read all that comes before.
_MAY_LACK_AN_INDEX = ("ogg", "mpeg", "flv")
_ROOM_BYTES = 8 << 20
Packet = Any


class Undecodable(OSError):
    """FFmpeg finds no audio in a file."""


class Decoder:
    """Gives the frames of each packet, at one rate whatever it holds."""

    def __init__(
        self, container: InputContainer, rate: int, channels: int, gap: Span | None
    ) -> None:
        stream: Any = container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise Undecodable("Format not recognised, or it has no audio")
        self.container, self.stream, self.rate, self.channels = container, stream, rate, channels
        self.lost_seconds, self._gap = 0.0, gap
        self._codec = stream.codec_context
        self._codec.thread_count = 1
        if self._codec.name == "flac":  # else a damaged frame is a burst of noise
            self._codec.options = {"err_detect": "crccheck+explode"}
        self._resampler: av.AudioResampler | None = None
        self._resampled_from: tuple[int, str, str] | None = None

    def packets(self) -> Iterator[Packet]:
        """Up to the first that cannot be read, and then an empty one, which drains the codec."""
        with suppress(av.InvalidDataError, av.EOFError, av.PatchWelcomeError):
            yield from (packet for packet in self.container.demux(self.stream) if packet.size)
        yield av.Packet()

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
                if isinstance(error, MemoryError):
                    raise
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
            if isinstance(error, MemoryError):
                raise
            seconds = float((packet.duration or 0) * self.stream.time_base)
            if not self._codec.name.startswith("amr"):
                self.lost_seconds += seconds
                return []
            # A phone marks its pauses with frames that FFmpeg does not know, and would drop.
            frames = [_silence(seconds, self._codec.rate)]
        if frames and not self.rate:
            self.rate, self.channels = frames[0].rate, frames[0].layout.nb_channels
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
    try:
        with av.open(file, "r", form, options, metadata_errors="ignore") as container:
            yield Decoder(container, rate, channels, gap)
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):  # of a class that lhotse could not pass on
            raise MemoryError(str(error)) from error
        raise Undecodable(f"Format not recognised, or damaged ({error.strerror})") from error


def follow(
    source: Source, route: Route, rate: int, channels: int
) -> Generator[tuple[int, Frame], None, None]:
    """The frames up to the end of the route's parts, each with its first sample."""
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
