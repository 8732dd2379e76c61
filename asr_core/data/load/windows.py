"""The audio and the timeline of a window, from those of the utterances that it joins."""

from collections.abc import Sequence

import numpy as np

from asr_core.audio import Samples
from asr_core.data.load.batch import Example, TimedTokens, Timeline
from asr_core.data.load.plan import Item, Part
from asr_core.data.manifest import Manifest
from asr_core.tokenizer import Tokenizer

_SILENT_SHARE = 0.1
_HUM_SHARE = 0.3
_NOISE_LEVELS_DB = (-70.0, -15.0)
_HUM_HZ = (50.0, 2000.0)


def join_samples(placed: Sequence[tuple[Part, Example]], count: int, rate: int) -> Samples:
    """Return `count` samples at `rate` Hz: each of `placed` at its start, and zeros between."""
    samples = np.zeros(count, np.float32)
    for part, example in placed:
        first = round(part.start * rate)
        own = example.features[: count - first, 0]
        samples[first : first + len(own)] = own
    return samples


def make_noise(count: int, rate: int) -> Samples:
    """Draw `count` samples at `rate` Hz of silence, or of white to brown noise that may hum.

    It draws from NumPy's global generator, which the reader seeds.
    """
    if np.random.random() < _SILENT_SHARE:
        return np.zeros(count, np.float32)
    spectrum = np.fft.rfft(np.random.standard_normal(count))
    frequencies = np.fft.rfftfreq(count, 1 / rate).clip(min=20.0)
    noise = np.fft.irfft(spectrum / frequencies ** np.random.random(), count)
    noise /= noise.std()
    if np.random.random() < _HUM_SHARE:
        frequency = np.exp(np.random.uniform(*np.log(_HUM_HZ)))
        hum = np.sin(2 * np.pi * frequency * np.arange(count) / rate)
        noise = noise * np.random.random() ** 3 + hum
    level = 10 ** (np.random.uniform(*_NOISE_LEVELS_DB) / 20)
    return (level * noise).astype(np.float32)


def make_timeline(
    window: Item, placed: Sequence[tuple[Part, Example]], manifest: Manifest, tokenizer: Tokenizer
) -> Timeline:
    """Return what is said in a window, and before it.

    Args:
        window: An item with a layout.
        placed: Its parts, and last the one that is cut off, each with what has been read for it.
        manifest: The set, whose rows before the window's first give the earlier text. In a corpus
            that was cut from long recordings, they are what was really said before.
        tokenizer: Encodes the earlier text.
    """
    layout = window.layout
    assert layout is not None
    segments = [
        TimedTokens(part.start, part.start + part.item.seconds, example.tokens)
        for part, example in placed[: len(layout.parts)]
        if example.tokens
    ]
    cut_off = layout.cut_off.start if layout.cut_off and placed[-1][1].tokens else None
    language = manifest.about(window.row).language
    earlier = []
    start = 0.0
    for row in range(max(0, window.row - layout.earlier_rows), window.row):
        info = manifest.about(row)
        if info.text and info.language == language:
            end = start + int(manifest.milliseconds[row]) / 1000
            earlier.append(TimedTokens(start, end, tokenizer.encode(info.text)))
            start = end
    return Timeline(segments, cut_off, earlier)
