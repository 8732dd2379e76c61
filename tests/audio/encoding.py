"""Writing audio with PyAV, in whatever it can encode."""

import io
from contextlib import suppress
from functools import cache

import av
import numpy as np
from scipy.signal import correlate, lfilter, resample_poly

# These make the slow encoders several times quicker. The files are as valid as any others.
FAST_OPTIONS = {
    "aac": {"aac_coder": "fast"},
    "libopus": {"compression_level": 0},
    "libmp3lame": {"compression_level": 9},
}


def speech(seconds, rate=16_000, seed=0):
    """Return a voice of changing pitch and loudness, no stretch of which is like another."""
    random = np.random.default_rng(seed)
    count = round(seconds * 16_000)
    knots = np.arange(0, count + 1600, 1600)
    pitch, level = (
        np.interp(np.arange(count), knots, random.uniform(*limits, len(knots)))
        for limits in ((90, 260), (0.3, 1))
    )
    pulses = np.diff(np.floor(np.cumsum(pitch) / 16_000), prepend=0)
    voice = pulses - pulses.mean() + random.normal(0, 0.01, count)
    for formant in (600, 1500):
        voice = lfilter([1], [1, -1.9 * np.cos(2 * np.pi * formant / 16_000), 0.9025], voice)
    voice = resample_poly(level * voice, rate, 16_000)
    return (0.5 * voice / np.abs(voice).max()).astype(np.float32)


class Pipe(io.RawIOBase):
    """A file that cannot seek, so that headers stay as they were first written."""

    def __init__(self):
        self.content = bytearray()

    def writable(self):
        return True

    def write(self, content):
        self.content += content
        return len(content)


def encode(
    audio,
    rate,
    container,
    codec,
    layout=None,
    *,
    seekable=True,
    options=None,
    video=False,
    **codec_options,
):
    """Return the bytes of a file with `audio`, which is (time,) or (channels, time)."""
    audio = np.ascontiguousarray(np.atleast_2d(audio), np.float32)
    layout = layout or ("mono", "stereo")[len(audio) - 1]
    file = io.BytesIO() if seekable else Pipe()
    with av.open(file, "w", container, container_options=options) as output:
        codec_options = {"strict": "experimental"} | FAST_OPTIONS.get(codec, {}) | codec_options
        codec_options = {key: str(value) for key, value in codec_options.items()}
        picture = output.add_stream("mpeg4", 5, width=32, height=32) if video else None
        stream = output.add_stream(codec, rate, codec_options, layout=layout)
        if "b" in codec_options:
            stream.bit_rate = int(codec_options["b"])
        for number, start in enumerate(range(0, audio.shape[1], rate // 5)):
            piece = np.ascontiguousarray(audio[:, start : start + rate // 5])
            frame = av.AudioFrame.from_ndarray(piece, "fltp", layout)
            frame.rate = rate
            frame.pts = start
            output.mux(stream.encode(frame))
            if picture:
                shade = np.full((32, 32, 3), number % 256, np.uint8)
                output.mux(picture.encode(av.VideoFrame.from_ndarray(shade)))
        for each in filter(None, (stream, picture)):
            output.mux(each.encode(None))
    return file.getvalue() if seekable else bytes(file.content)


@cache
def encoders():
    """Return PyAV's audio encoders by name."""
    found = {}
    for name in sorted(av.codecs_available):
        with suppress(ValueError):
            if (codec := av.Codec(name, "w")).type == "audio":
                found[codec.name] = codec
    return found


def lag_and_likeness(found, expected):
    """Return by how many samples `found` is late, and its correlation with `expected` there."""
    lag = int(correlate(found, expected, method="fft").argmax()) - len(expected) + 1
    found = found[max(0, lag) :]
    expected = expected[max(0, -lag) :]
    count = min(len(found), len(expected))
    return lag, np.corrcoef(found[:count], expected[:count])[0, 1]
