"""Synthetic corpora with LibriSpeech's layout, durations and speaking rate."""

import os
import string
from pathlib import Path

import numpy as np
import soundfile

RATE = 16_000
_LETTERS_PER_SECOND = 14.5
_VOCABULARY_SIZE = 8000
_ALPHABET = " " + string.ascii_uppercase


def draw_durations(count: int) -> np.ndarray:
    """Return `count` durations like LibriSpeech's: most near 14.5 s, the rest from 2 s up."""
    random = np.random.default_rng(0)
    common = random.normal(14.5, 1.2, count)
    spread = random.uniform(2, 13, count)
    return np.where(random.random(count) < 0.7, common, spread).clip(2, 20)


def draw_texts(durations: np.ndarray) -> list[str]:
    """Return a sentence for each of `durations`, in random words that follow Zipf's law."""
    random = np.random.default_rng(0)
    ranks = np.arange(1, _VOCABULARY_SIZE + 1)
    sizes = random.poisson(0.65 * np.log(ranks + 3)) + 1
    words = ["".join(random.choice(list(_ALPHABET[1:]), size)) for size in sizes]
    cumulative = np.cumsum(1 / ranks) / np.sum(1 / ranks)
    sentences = []
    for letters in (durations * _LETTERS_PER_SECOND).astype(int):
        sentence = " ".join(words[n] for n in cumulative.searchsorted(random.random(letters)))
        sentences.append(sentence[:letters].strip())
    return sentences


def write_part(folder: Path, durations: np.ndarray, num_files: int | None = None) -> None:
    """Write utterances of `durations` seconds to `folder`, with a tone for each letter.

    With `num_files`, only that many audio files are real, and the others are links to them. That
    makes a large part quickly, which takes as long to train on but cannot be learnt.
    """
    chapter = folder / "1" / "1"
    random = np.random.default_rng(0)
    chapter.mkdir(parents=True)
    num_files = num_files or len(durations)
    durations = np.resize(durations[:num_files], len(durations))
    names = [f"{folder.name}-{number:05d}" for number in range(len(durations))]
    sentences = draw_texts(durations)
    for number, (name, seconds, text) in enumerate(zip(names, durations, sentences, strict=True)):
        if number >= num_files:
            os.symlink(f"{names[number % num_files]}.flac", chapter / f"{name}.flac")
            continue
        samples = int(seconds * RATE)
        pitches = 200 * 1.13 ** np.array([_ALPHABET.index(letter) for letter in text])
        phases = np.cumsum(pitches[np.arange(samples) * len(text) // samples]) / RATE
        audio = 0.3 * np.sin(2 * np.pi * phases) + random.normal(0, 0.01, samples)
        soundfile.write(chapter / f"{name}.flac", audio, RATE)
    lines = (f"{name} {text}\n" for name, text in zip(names, sentences, strict=True))
    (chapter / "1-1.trans.txt").write_text("".join(lines))
