"""Audio from a pipe, decoded as it arrives."""

from collections.abc import Iterator
from typing import BinaryIO

from asr_core.audio import ffmpeg
from asr_core.audio.frames import samples_of
from asr_core.audio.samples import Samples

# FFmpeg would otherwise read seconds ahead, to learn what the header has already said.
_AT_ONCE = {"probesize": "32", "analyzeduration": "0", "max_probe_packets": "1"}


def pieces(pipe: BinaryIO, raw_rate: int | None) -> Iterator[tuple[Samples, int]]:
    """Each is (channels, time), with its rate. `raw_rate` is for bare 16-bit mono samples.

    `pipe` must be unbuffered, so that a read gives what there is.
    """
    options = _AT_ONCE | ({"sample_rate": str(raw_rate)} if raw_rate else {"ignore_length": "1"})
    with ffmpeg.decoder_of(pipe, "s16le" if raw_rate else None, options) as decoder:
        for packet in decoder.packets():
            for frame in decoder.decode(packet):
                yield samples_of(frame, decoder.channels), decoder.rate
