"""Made-up corpora with LibriSpeech's layout, lengths and rate of letters, needing no download."""

import os
import string
from pathlib import Path

import numpy as np
import soundfile

RATE = 16_000
_LETTERS_PER_SECOND, _WORDS = 14.5, 8000
_ALPHABET = " " + string.ascii_uppercase


def realistic_seconds(count: int) -> np.ndarray:
    """Durations like LibriSpeech's: most near 14.5 s, and the rest spread from 2 s up."""
    random = np.random.default_rng(0)
    common, spread = random.normal(14.5, 1.2, count), random.uniform(2, 13, count)
    return np.where(random.random(count) < 0.7, common, spread).clip(2, 20)


def texts(durations: np.ndarray) -> list[str]:
    """Sentences of made-up words, of which the common ones are short, as by Zipf's law."""
    random, ranks = np.random.default_rng(0), np.arange(1, _WORDS + 1)
    sizes = random.poisson(0.65 * np.log(ranks + 3)) + 1
    words = ["".join(random.choice(list(_ALPHABET[1:]), size)) for size in sizes]
    odds = np.cumsum(1 / ranks) / np.sum(1 / ranks)
    sentences = []
    for letters in (durations * _LETTERS_PER_SECOND).astype(int):
        sentence = " ".join(words[n] for n in odds.searchsorted(random.random(letters)))
        sentences.append(sentence[:letters].strip())
    return sentences


def write_part(folder: Path, durations: np.ndarray, recordings: int | None = None) -> None:
    """Each letter is a tone, so a model can learn the part.

    With `recordings`, only so many files are real, and the others are links to those. That makes
    a large part quickly, which takes the same time to train on, but cannot be learnt.
    """
    chapter, random = folder / "1" / "1", np.random.default_rng(0)
    chapter.mkdir(parents=True)
    recordings = recordings or len(durations)
    durations = np.resize(durations[:recordings], len(durations))
    names = [f"{folder.name}-{number:05d}" for number in range(len(durations))]
    sentences = texts(durations)
    for number, (name, seconds, text) in enumerate(zip(names, durations, sentences, strict=True)):
        if number >= recordings:
            os.symlink(f"{names[number % recordings]}.flac", chapter / f"{name}.flac")
            continue
        samples = int(seconds * RATE)
        pitches = 200 * 1.13 ** np.array([_ALPHABET.index(letter) for letter in text])
        phases = np.cumsum(pitches[np.arange(samples) * len(text) // samples]) / RATE
        audio = 0.3 * np.sin(2 * np.pi * phases) + random.normal(0, 0.01, samples)
        soundfile.write(chapter / f"{name}.flac", audio, RATE)
    lines = (f"{name} {text}\n" for name, text in zip(names, sentences, strict=True))
    (chapter / "1-1.trans.txt").write_text("".join(lines))
