"""AN4's utterances as one long recording, and counting errors, for the benchmarks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein
from scipy.stats import mannwhitneyu

from asr_core.data import Utterance
from asr_core.scoring.alignment import count_errors
from asr_core.scoring.rates import WER

RATE = 16_000
PAUSES = {"silence": 0.0, "faint noise": 1e-4, "noise": 2e-3}  # the deviation of their samples
_PAUSE_SECONDS = 0.5, 1.5


class Spoken(NamedTuple):
    text: str
    start: float
    end: float


def shuffled(utterances: Sequence[Utterance]) -> Iterator[Utterance]:
    """Again and again, each time in another order."""
    random = np.random.default_rng(0)
    while True:
        yield from (utterances[n] for n in random.permutation(len(utterances)))


def join(
    utterances: Iterator[Utterance],
    path: Path,
    noise: float,
    *,
    seconds: float = np.inf,
) -> list[Spoken]:
    random, spoken = np.random.default_rng(0), []
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for each in utterances:
            start = file.frames / RATE
            file.write(soundfile.read(each.audio)[0])
            spoken.append(Spoken(each.text, start, file.frames / RATE))
            file.write(random.normal(0, noise, round(RATE * random.uniform(*_PAUSE_SECONDS))))
            if file.frames >= seconds * RATE:
                break
    return spoken


def wer(said: Sequence[str], heard: Sequence[str]) -> float:
    errors = sum(count_errors(a, b, WER) for a, b in zip(said, heard, strict=True))
    return 100 * errors / sum(len(each.split()) for each in said)


def counterparts(said: list[str], heard: list[str]) -> list[int | None]:
    """For each word heard, the place of the one that it stands for; None if it is inserted."""
    places: list[int | None] = [None] * len(heard)
    for step in Levenshtein.opcodes(said, heard):
        if step.tag in ("equal", "replace"):
            places[step.dest_start : step.dest_end] = range(step.src_start, step.src_end)
    return places


def auc(higher: Sequence[float], lower: Sequence[float]) -> float:
    return float(mannwhitneyu(higher, lower).statistic) / (len(higher) * len(lower))
