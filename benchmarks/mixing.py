"""Long recordings that are mixed from utterances, in easy and in hard conditions."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from scipy.signal import butter, lfilter

from asr_core.audio import Samples
from asr_core.data import Utterance
from benchmarks.synthetic import RATE

_SPEECH_DB = -26.0  # the louder speaker's level, below full scale
_GAP_SECONDS = 0.0, 1.2
_BREAK_SECONDS = 8.0, 30.0
_UTTERANCES_BETWEEN_BREAKS = 6
_BABBLING_VOICES = 12
_KNOCK_EVERY_SECONDS = 4.0
_KNOCK_DB = 0.0, 20.0  # above the speech, over a knock's tenth of a second


class Segment(NamedTuple):
    """An utterance's text, and its start and end in a long recording, in seconds."""

    text: str
    start: float
    end: float


class Condition(NamedTuple):
    """An acoustic condition. Its levels are in decibels below the louder speaker."""

    name: str
    level_difference: float = 0.0  # every other utterance is so much quieter
    noise: str = "white"
    noise_below: float = 35.0
    has_knocks: bool = False
    has_music: bool = False  # in the breaks, as loud as the speech


CONDITIONS = [
    Condition("level"),
    Condition("10-db-apart", level_difference=10),
    Condition("20-db-apart", level_difference=20),
    Condition("25-db-apart", level_difference=25),
    Condition("white", noise="white", noise_below=10),
    Condition("pink", noise="pink", noise_below=10),
    Condition("babble", noise="babble", noise_below=10),
    Condition("knocks", has_knocks=True),
    Condition("music", has_music=True),
]


class Mix(NamedTuple):
    """A long recording at 16 kHz, and the utterances in it."""

    samples: Samples
    segments: list[Segment]

    def clip(self, segment: Segment) -> Samples:
        """Return the samples of `segment`."""
        return self.samples[round(RATE * segment.start) : round(RATE * segment.end)]


def join(
    utterances: Iterable[Utterance], path: Path, noise: float, seconds: float = np.inf
) -> list[Segment]:
    """Write utterances as one recording with gaps of 0.5 to 1.5 s, and return where each lies.

    Args:
        utterances: The utterances in order, which may be endless.
        path: The audio file to write.
        noise: The standard deviation of the samples in the gaps.
        seconds: The length after which no more utterances are added.
    """
    random = np.random.default_rng(0)
    segments = []
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for utterance in utterances:
            start = file.frames / RATE
            file.write(soundfile.read(utterance.audio)[0])
            segments.append(Segment(utterance.text, start, file.frames / RATE))
            file.write(random.normal(0, noise, round(RATE * random.uniform(0.5, 1.5))))
            if file.frames >= seconds * RATE:
                break
    return segments


def mix(
    utterances: Sequence[Utterance], condition: Condition, babblers: Sequence[Utterance], seed: int
) -> Mix:
    """Join utterances with short gaps and some long breaks, and add a condition's sounds.

    Args:
        utterances: The speech, in order.
        condition: The levels, and the sounds to add.
        babblers: Other utterances, from which babble is made.
        seed: Determines the gaps and the sounds.
    """
    # The times have a generator of their own, so that they are the same in all conditions.
    timing = np.random.default_rng(seed)
    random = np.random.default_rng([seed, 1])
    parts = []
    segments = []
    length = 0
    for number, utterance in enumerate(utterances):
        speech = _trim(soundfile.read(utterance.audio)[0])
        speech = _at_level(speech, condition.level_difference if number % 2 else 0)
        segments.append(Segment(utterance.text, length / RATE, (length + len(speech)) / RATE))
        gap = np.zeros(round(RATE * timing.uniform(*_GAP_SECONDS)))
        if (number + 1) % _UTTERANCES_BETWEEN_BREAKS == 0:
            pause = np.zeros(round(RATE * timing.uniform(*_BREAK_SECONDS)))
            if condition.has_music:
                pause = _at_level(_music(len(pause), random), 0)
            gap = np.concatenate([gap[::2], pause, gap[::2]])
        parts += [speech, gap]
        length += len(speech) + len(gap)
    noise = make_noise(condition.noise, length, babblers, random)
    samples = np.concatenate(parts) + _at_level(noise, condition.noise_below)
    if condition.has_knocks:
        samples += _knocks(length, random)
    return Mix(samples.clip(-1, 1).astype(np.float32), segments)


def _trim(samples: np.ndarray) -> np.ndarray:
    """Leave a tenth of a second around the speech, so that the gaps are as short as they say."""
    step = RATE // 100
    levels = samples[: len(samples) // step * step].reshape(-1, step).std(axis=1)
    speech = np.flatnonzero(levels > 0.25 * samples.std())
    return samples[max(0, speech[0] - 10) * step : (speech[-1] + 11) * step]


def _at_level(samples: np.ndarray, below: float) -> np.ndarray:
    return samples / samples.std() * 10 ** ((_SPEECH_DB - below) / 20)


def make_noise(
    kind: str, length: int, babblers: Sequence[Utterance], random: np.random.Generator
) -> np.ndarray:
    """Return `length` samples of a `kind` of noise: white, pink, or the `babblers`' babble."""
    if kind == "babble":
        talk = np.concatenate([_at_level(soundfile.read(x.audio)[0], 0) for x in babblers])
        babble = np.zeros(length)
        for shift in random.integers(len(talk), size=_BABBLING_VOICES):
            babble += np.resize(np.roll(talk, shift), length)
        return babble
    white = random.normal(size=length)
    if kind == "white":
        return white
    frequencies = np.fft.rfftfreq(length, 1 / RATE)
    return np.fft.irfft(np.fft.rfft(white) / np.sqrt(frequencies.clip(min=20)), length)


def _knocks(length: int, random: np.random.Generator) -> np.ndarray:
    """Return dull bursts that die away, at random times during the speech and between it."""
    knocks = np.zeros(length)
    size = RATE // 10
    decay = np.exp(-np.arange(size) / (0.02 * RATE))
    for start in random.integers(length - size, size=round(length / RATE / _KNOCK_EVERY_SECONDS)):
        burst = lfilter(*butter(1, random.uniform(300, 2000), fs=RATE), random.normal(size=size))
        knocks[start : start + size] += _at_level(burst * decay, -random.uniform(*_KNOCK_DB))
    return knocks


def _music(length: int, random: np.random.Generator) -> np.ndarray:
    """Return synthetic music: a tune with vibrato, held chords, a bass and a drum."""
    beat = round(RATE * 60 / random.uniform(80, 140))
    scale = 110 * 2 ** ((random.integers(12) + np.array([0, 2, 4, 5, 7, 9, 11])) / 12)
    music = np.zeros(length + 4 * beat)
    for number, start in enumerate(range(0, length, beat // 2)):
        sounds = [_note(2 * random.choice(scale), beat, vibrato=0.01)]
        if number % 2:
            sounds.append(0.7 * random.normal(size=beat) * np.exp(-np.arange(beat) / 400))
        if number % 8 == 0:
            root = random.integers(7)
            chord = np.take(scale, [root, root + 2, root + 4], mode="wrap")
            sounds += [0.5 * _note(pitch, 4 * beat) for pitch in (*chord, chord[0] / 2)]
        for sound in sounds:
            music[start : start + len(sound)] += sound
    return music[:length]


def _note(pitch: float, length: int, vibrato: float = 0.0) -> np.ndarray:
    times = np.arange(length) / RATE
    phase = 2 * np.pi * pitch * np.cumsum(1 + vibrato * np.sin(2 * np.pi * 6 * times)) / RATE
    partials = np.arange(1, 9)[:, None]
    envelope = np.minimum(times / 0.02, 1) * np.exp(-3 * times / times[-1])
    return (np.sin(partials * phase) / partials).sum(axis=0) * envelope
