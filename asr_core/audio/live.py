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
from asr_core.audio.edits import edited_blocks
from asr_core.audio.frames import samples_of
from asr_core.audio.header import Undecodable, blaming_the_file, rate_problem
from asr_core.audio.samples import Samples, mono
from asr_core.audio.source import splitter_for

log = logging.getLogger(__name__)
# FFmpeg would otherwise read seconds ahead, to learn what the header has already said.
_AT_ONCE = {"probesize": "32", "analyzeduration": "0", "max_probe_packets": "1"}
# FLV and MPEG streams have no such header. FFmpeg learns of their tracks from the packets.
_WITHOUT_FRAME_RATE = {"fpsprobesize": "0"}  # FFmpeg would wait for 40 pictures to measure that.
_FLV = b"FLV"
_PROGRAM_STREAM = b"\x00\x00\x01\xba"
_CHUNK = 1 << 15


def pieces(pipe: BinaryIO, raw_rate: int | None) -> Iterator[tuple[Samples, int]]:
    """Yield pieces of (channels, time) on the player's clock, each with its rate.

    A known layout of more than two channels comes mixed down. `raw_rate` is for bare 16-bit mono
    samples. `pipe` must be unbuffered, so that a read gives what there is.
    """
    broadcast = _Broadcast(pipe, raw_rate)
    with blaming_the_file():
        for block in edited_blocks(broadcast.settled_blocks(), broadcast.clock.edits):
            yield block, broadcast.rate
    if broadcast.clock.jumps:
        log.warning(f"The live input: {playback.JUMP_WARNING}")


class _Broadcast:
    def __init__(self, pipe: BinaryIO, raw_rate: int | None) -> None:
        self.clock = Clock()
        self.rate = 0
        self._channels = 0
        self._pipe = pipe
        self._raw_rate = raw_rate

    def settled_blocks(self) -> Iterator[Samples]:
        """Yield the decoded samples, each once the clock knows what goes before it."""
        held = deque[Samples]()
        given = 0
        for block in self._blocks():
            held.append(block)
            while held and given < self.clock.settled:
                given += held[0].shape[1]
                yield held.popleft()
        self.clock.finish()
        yield from held

    def _blocks(self) -> Iterator[Samples]:
        form = "s16le" if self._raw_rate else None
        for part, options in self._parts():
            with ffmpeg.decoder_of(part, form, options, self.rate, self._channels) as decoder:
                for _, frames in playback.play(decoder, self.clock):
                    self.rate = decoder.rate
                    self._channels = decoder.channels
                    if frames and (problem := rate_problem(self.rate)):
                        raise Undecodable(problem)
                    for frame in frames:
                        samples = samples_of(frame, self._channels)
                        yield mono(samples, decoder.downmix)[None] if decoder.downmix else samples
                if decoder.failure:
                    log.warning(f"The rest of the live input cannot be read ({decoder.failure}).")

    def _parts(self) -> Iterator[tuple[Any, dict[str, str]]]:
        """Yield each stretch of bytes that FFmpeg is to open by itself, with the options."""
        if self._raw_rate:
            yield self._pipe, _AT_ONCE | {"sample_rate": str(self._raw_rate)}
            return
        chunks: Iterator[bytes] = iter(partial(self._pipe.read, _CHUNK), b"")
        start = b""
        for chunk in chunks:
            start += chunk
            if len(start) >= mpegts.SIGNATURE_BYTES:
                break
        chunks = chain([start], chunks)
        splitter = splitter_for(start)
        if splitter:
            chunks = splitter(chunks)
        if mpegts.is_transport_stream(start):
            options = _WITHOUT_FRAME_RATE | {"analyzeduration": "1000000"}  # microseconds
        elif start.startswith((_FLV, _PROGRAM_STREAM)):
            options = _WITHOUT_FRAME_RATE | {"probesize": str(ffmpeg.LONGEST_PROBE_BYTES)}
        else:
            options = _AT_ONCE | {"ignore_length": "1"}
        for first in filter(None, chunks):
            part = _Part(chain([first], chunks))
            yield part, options
            if not part.has_ended:
                return


class _Part(io.RawIOBase):
    """A file that cannot seek, of the chunks up to the first empty one."""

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
