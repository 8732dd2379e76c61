"""Writing videos whose sound has gaps or odd timestamps, and reading them in each way."""

import io
from fractions import Fraction

import av
import numpy as np

from asr_core import audio
from asr_core.audio import live
from tests.audio.encoding import FAST_OPTIONS, Pipe, lag_and_likeness

RATE = 16_000
SOUND_CODECS = {"webm": "libopus", "ogg": "libopus", "mpeg": "mp2"}
PICTURE_CODECS = {"flv": "flv", "webm": "libvpx", "mpegts": "libx264", "mpeg": "mpeg2video"}


def film(
    samples,
    container,
    *,
    due=lambda seconds: seconds,
    picture=None,
    start=0,
    codec=None,
    tracks=1,
    seekable=True,
    **options,
):
    """Return the bytes of a file in which the sound of each time is `due` then, or lost if None.

    `picture` holds the times of the video's frames. `start` is added to all timestamps.
    """
    file = io.BytesIO() if seekable else Pipe()
    options = {key: str(value) for key, value in options.items()}
    with av.open(file, "w", container, container_options=options) as output:
        packets = [] if picture is None else _picture_packets(output, picture, start)
        for _ in range(tracks):
            codec = codec or SOUND_CODECS.get(container, "aac")
            fast = {key: str(value) for key, value in FAST_OPTIONS.get(codec, {}).items()}
            stream = output.add_stream(codec, RATE, fast, layout="mono")
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.rate = RATE
            frame.pts = 0
            for packet in stream.encode(frame) + stream.encode(None):
                seconds = due(float(packet.pts * packet.time_base))
                if seconds is not None:
                    packet.pts = round((seconds + start) / packet.time_base)
                    packet.dts = packet.pts
                    packets.append(packet)
        output.mux(sorted(packets, key=lambda each: each.dts * each.time_base))
    return file.getvalue() if seekable else bytes(file.content)


def _picture_packets(output, times, start):
    codec = PICTURE_CODECS.get(output.format.name, "mpeg4")
    stream = output.add_stream(codec, 5, width=32, height=32, time_base=Fraction(1, 5))
    stream.codec_context.thread_count = 1
    packets = []
    for seconds in times:
        frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
        frame.pts = round(5 * (seconds + start))
        packets += stream.encode(frame)
    return packets + stream.encode(None)


def frames_until(end, start=0):
    return np.arange(5 * start, 5 * end) / 5


def without(start, end):
    """Return a `due` that loses the packets between those times."""
    return lambda seconds: None if start <= seconds < end else seconds


def delayed(after, by):
    """Return a `due` that moves the packets from a time on."""
    return lambda seconds: seconds + by if seconds >= after else seconds


def from_file(folder, content):
    """Return the mono samples at 16 kHz, and the header."""
    (folder / "film").write_bytes(content)
    source = audio.Source(folder / "film")
    header = audio.scan(source)
    assert isinstance(header, audio.Header), header
    samples = audio.to_mono(
        np.concatenate(list(audio.read_blocks(source, header)), 1), header.downmix
    )
    assert len(samples) == header.frames
    return samples[:: header.rate // RATE], header


class Trickle(io.RawIOBase):
    """A pipe, which cannot seek and gives a little at a time."""

    def __init__(self, content):
        self.content = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.content.readinto(memoryview(buffer)[:1000])


def from_pipe(content):
    blocks, rates = zip(*live.decode_pipe(Trickle(content), None), strict=True)
    return np.concatenate(blocks, axis=1).mean(axis=0)[:: rates[0] // RATE]


def time_of(found, sound, seconds):
    """Return when the 0.4 s of `sound` from `seconds` are heard in `found`."""
    lag, likeness = lag_and_likeness(found, sound[round(seconds * RATE) :][: 2 * RATE // 5])
    assert likeness > 0.8
    return lag / RATE
