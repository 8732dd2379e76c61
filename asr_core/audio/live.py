"""Audio from a pipe, decoded as it arrives."""

import io
import logging
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from asr_core.audio import ffmpeg, mpegts, playback
from asr_core.audio.clock import Clock
from asr_core.audio.edits import apply_edits_to_blocks
from asr_core.audio.frames import to_samples
from asr_core.audio.header import Undecodable, as_file_errors, describe_bad_rate
from asr_core.audio.samples import Samples, to_mono
from asr_core.audio.source import choose_splitter

log = logging.getLogger(__name__)
# FFmpeg would otherwise read seconds ahead, to learn what the header has already said.
_MINIMAL_PROBE = {"probesize": "32", "analyzeduration": "0", "max_probe_packets": "1"}
# FLV and MPEG streams have no such header. FFmpeg learns of their tracks from the packets.
_WITHOUT_FRAME_RATE = {"fpsprobesize": "0"}  # FFmpeg would wait for 40 pictures to measure that.
_FLV = b"FLV"
_PROGRAM_STREAM = b"\x00\x00\x01\xba"
_CHUNK = 1 << 15


def decode_pipe(pipe: BinaryIO, raw_rate: int | None) -> Iterator[tuple[Samples, int]]:
    """Yield pieces of (channels, time) on the player's clock, each with its rate.

    A known layout of more than two channels comes mixed down. `raw_rate` is for bare 16-bit mono
    samples. `pipe` must be unbuffered, so that a read gives what there is.
    """
    reader = _PipeReader(pipe, raw_rate)
    with as_file_errors():
        for block in apply_edits_to_blocks(reader.final_blocks(), reader.clock.edits):
            yield block, reader.rate
    if reader.clock.jumps:
        log.warning(f"The live input: {playback.JUMP_WARNING}")


class _PipeReader:
    def __init__(self, pipe: BinaryIO, raw_rate: int | None) -> None:
        self.clock = Clock()
        self.rate = 0
        self._channels = 0
        self._pipe = pipe
        self._raw_rate = raw_rate

    def final_blocks(self) -> Iterator[Samples]:
        """Yield the decoded samples, each once the clock knows what goes before it."""
        pending = deque[Samples]()
        num_yielded = 0
        for block in self._decode():
            pending.append(block)
            while pending and num_yielded < self.clock.num_final_samples:
                num_yielded += pending[0].shape[1]
                yield pending.popleft()
        self.clock.finish()
        yield from pending

    def _decode(self) -> Iterator[Samples]:
        format_name = "s16le" if self._raw_rate else None
        for part, options in self._parts():
            with ffmpeg.open_file(part, format_name, options, self.rate, self._channels) as decoder:
                for _, frames in playback.play(decoder, self.clock):
                    self.rate = decoder.rate
                    self._channels = decoder.channels
                    problem = describe_bad_rate(self.rate) if frames else None
                    if problem:
                        raise Undecodable(problem)
                    for frame in frames:
                        samples = to_samples(frame, self._channels)
                        if decoder.downmix:
                            samples = to_mono(samples, decoder.downmix)[None]
                        yield samples
                if decoder.failure:
                    log.warning(f"The rest of the live input cannot be read ({decoder.failure}).")

    def _parts(self) -> Iterator[tuple[Any, dict[str, str]]]:
        """Yield each stretch of bytes that FFmpeg is to open by itself, with the options."""
        if self._raw_rate:
            yield self._pipe, _MINIMAL_PROBE | {"sample_rate": str(self._raw_rate)}
            return
        chunks: Iterator[bytes] = iter(partial(self._pipe.read, _CHUNK), b"")
        start = b""
        for chunk in chunks:
            start += chunk
            if len(start) >= mpegts.SIGNATURE_BYTES:
                break
        chunks = chain([start], chunks)
        splitter = choose_splitter(start)
        if splitter:
            chunks = splitter(chunks)
        if mpegts.is_transport_stream(start):
            options = _WITHOUT_FRAME_RATE | {"analyzeduration": "1000000"}  # microseconds
        elif start.startswith((_FLV, _PROGRAM_STREAM)):
            options = _WITHOUT_FRAME_RATE | {"probesize": str(ffmpeg.MAX_PROBE_BYTES)}
        else:
            options = _MINIMAL_PROBE | {"ignore_length": "1"}
        for first in filter(None, chunks):
            part = _Part(chain([first], chunks))
            yield part, options
            if not part.has_ended:
                return


class _Part(io.RawIOBase):
    """An unseekable file that holds the chunks up to the first empty one."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.has_ended = False
        self._chunks = chunks
        self._rest = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest and not self.has_ended:
            self._rest = next(self._chunks, b"")
            self.has_ended = not self._rest
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count
