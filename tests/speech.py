"""The tests' speech: small corpora of tones, and the real recordings where they are present."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support import ROOT

SPEECH = Path(os.environ.get("ASR_TEST_DATA", ROOT.parent / "shared" / "data"))
needs_speech = pytest.mark.skipif(
    not (SPEECH / "an4").is_dir(), reason="needs real speech: set ASR_TEST_DATA"
)


def write_part(folder, durations, speaker=1, beeps=False, base_pitch=300.0, chapter="1"):
    """A part in LibriSpeech's layout, in which each word is a tone; return its ids.

    With `beeps`, the tones are short. A model learns those in seconds.
    """
    folder = folder / str(speaker) / chapter
    folder.mkdir(parents=True)
    lines = []
    for number, seconds in enumerate(durations):
        name = f"{speaker}-{chapter}-{number:04d}"
        random = np.random.RandomState(1000 * speaker + number)
        words = random.randint(4, size=max(1, int(seconds * 2)))
        times = np.arange(int(seconds * 16000))
        pitch = base_pitch * (1 + words[times * len(words) // len(times)])
        level = 0.3 * (abs(times * len(words) / len(times) % 1 - 0.5) < 0.08) if beeps else 0.3
        audio = level * np.sin(2 * np.pi * pitch * times / 16000) + random.normal(
            0, 0.02, len(times)
        )
        soundfile.write(folder / f"{name}.flac", audio, 16000)
        lines.append(f"{name} {' '.join(['DO', 'RE', 'MI', 'FA'][word] for word in words)}\n")
    (folder / f"{speaker}-{chapter}.trans.txt").write_text("".join(lines))
    return [line.split()[0] for line in lines]


def write_corpus(folder, beeps=False):
    write_part(folder / "train", [1 + 0.05 * n for n in range(24)], beeps=beeps)
    write_part(folder / "dev", [1.0, 1.3, 1.6, 1.9, 2.2], speaker=2, beeps=beeps)
    return folder


def write_speakers(folder):
    """Three voices, in two parts of 10:1 in size. The dev set has all three."""
    for speaker, base_pitch in ((1, 150.0), (2, 700.0), (3, 1700.0)):
        write_part(
            folder / "train", [1 + 0.05 * n for n in range(10)], speaker, base_pitch=base_pitch
        )
        for part, durations in (("more", [1.225]), ("dev", [1.1, 1.6])):
            write_part(folder / part, durations, speaker, base_pitch=base_pitch, chapter=part)
    return folder


def audio_of(corpus, name):
    (path,) = corpus.glob(f"*/*/*/{name}.flac")
    return path
