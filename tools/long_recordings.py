"""Long recordings in hard conditions, mixed from LibriSpeech's utterances for the benchmarks."""

import runpy
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from scipy.signal import butter, lfilter

from asr_core.audio import Samples
from asr_core.data import Utterance
from asr_core.system.resources import RECIPES
from asr_core.text import TextConfig

from an4_joined import RATE, Spoken

_SPEECH_DB = -26.0  # the louder speaker's level, below full scale
_GAP_SECONDS = 0.0, 1.2
_BREAK_SECONDS = 8.0, 30.0
_UTTERANCES_BETWEEN_BREAKS = 6
_BABBLING_VOICES = 12
_KNOCK_EVERY_SECONDS = 4.0
_KNOCK_DB = 0.0, 20.0  # above the speech, over a knock's tenth of a second


class Condition(NamedTuple):
    """Levels are in decibels below the louder speaker."""

    name: str
    apart: float = 0.0  # every other utterance is so much quieter
    noise: str = "white"
    noise_below: float = 35.0
    has_knocks: bool = False
    has_music: bool = False  # in the breaks, as loud as the speech


CONDITIONS = [
    Condition("level"),
    Condition("10-db-apart", apart=10),
    Condition("20-db-apart", apart=20),
    Condition("25-db-apart", apart=25),
    Condition("white", noise="white", noise_below=10),
    Condition("pink", noise="pink", noise_below=10),
    Condition("babble", noise="babble", noise_below=10),
    Condition("knocks", has_knocks=True),
    Condition("music", has_music=True),
]


class Mix(NamedTuple):
    samples: Samples
    spoken: list[Spoken]

    def clip(self, spoken: Spoken) -> Samples:
        return self.samples[round(RATE * spoken.start) : round(RATE * spoken.end)]


def read_halves(corpus: Path) -> dict[str, list[Utterance]]:
    """Split all parts of the corpus into `dev` and `test`. In each, the speakers take turns."""
    recipe = runpy.run_path(str(RECIPES / "librispeech" / "data.py"))
    config = recipe["DataConfig"](corpus_dir=str(corpus.absolute()))
    parts = sorted(path.name for path in corpus.iterdir() if path.is_dir())
    by_speaker = defaultdict(list)
    for utterance in recipe["read_parts"](config, parts, TextConfig()):
        by_speaker[utterance.speaker].append(utterance)
    halves = {}
    for first, name in enumerate(("dev", "test")):
        rounds = zip_longest(*(own[first::2] for own in by_speaker.values()))
        halves[name] = [utterance for turns in rounds for utterance in turns if utterance]
    return halves


def mix(
    utterances: Sequence[Utterance], condition: Condition, babblers: Sequence[Utterance], seed: int
) -> Mix:
    """Join the utterances with short gaps and some long breaks, and add the condition's sounds."""
    timing = np.random.default_rng(seed)  # apart from the sounds, so that conditions share times
    random = np.random.default_rng([seed, 1])
    parts = []
    spoken = []
    length = 0
    for number, utterance in enumerate(utterances):
        speech = _trimmed(soundfile.read(utterance.audio)[0])
        speech = _at_level(speech, condition.apart * (number % 2))
        spoken.append(Spoken(utterance.text, length / RATE, (length + len(speech)) / RATE))
        gap = np.zeros(round(RATE * timing.uniform(*_GAP_SECONDS)))
        if (number + 1) % _UTTERANCES_BETWEEN_BREAKS == 0:
            pause = np.zeros(round(RATE * timing.uniform(*_BREAK_SECONDS)))
            if condition.has_music:
                pause = _at_level(_music(len(pause), random), 0)
            gap = np.concatenate([gap[::2], pause, gap[::2]])
        parts += [speech, gap]
        length += len(speech) + len(gap)
    noise = _noise(condition.noise, length, babblers, random)
    samples = np.concatenate(parts) + _at_level(noise, condition.noise_below)
    if condition.has_knocks:
        samples += _knocks(length, random)
    return Mix(samples.clip(-1, 1).astype(np.float32), spoken)


def _trimmed(samples: np.ndarray) -> np.ndarray:
    """Leave a tenth of a second around the speech, so that the gaps are as short as they say."""
    step = RATE // 100
    levels = samples[: len(samples) // step * step].reshape(-1, step).std(axis=1)
    speech = np.flatnonzero(levels > 0.25 * samples.std())
    return samples[max(0, speech[0] - 10) * step : (speech[-1] + 11) * step]


def _at_level(samples: np.ndarray, below: float) -> np.ndarray:
    return samples / samples.std() * 10 ** ((_SPEECH_DB - below) / 20)


def _noise(
    kind: str, length: int, babblers: Sequence[Utterance], random: np.random.Generator
) -> np.ndarray:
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
    """Dull bursts that die away, during the speech and between it."""
    knocks = np.zeros(length)
    size = RATE // 10
    decay = np.exp(-np.arange(size) / (0.02 * RATE))
    for start in random.integers(length - size, size=round(length / RATE / _KNOCK_EVERY_SECONDS)):
        burst = lfilter(*butter(1, random.uniform(300, 2000), fs=RATE), random.normal(size=size))
        knocks[start : start + size] += _at_level(burst * decay, -random.uniform(*_KNOCK_DB))
    return knocks


def _music(length: int, random: np.random.Generator) -> np.ndarray:
    """A synthetic band: a tune with vibrato, held chords, a bass and a drum."""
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
