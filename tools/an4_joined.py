"""AN4's utterances as one long recording, and counting errors, for `measure_uses.py`."""

import runpy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein
from scipy.stats import mannwhitneyu

from asr_core.data import Utterance
from asr_core.resources import RECIPES
from asr_core.tokenizer import TextConfig

RATE = 16_000
PAUSES = {"silence": 0.0, "faint noise": 1e-4, "noise": 2e-3}  # the deviation of their samples


class Spoken(NamedTuple):
    text: str
    start: float
    end: float


def read_set(corpus: Path, name: str) -> list[Utterance]:
    recipe = runpy.run_path(str(RECIPES / "an4" / "data.py"))
    config = recipe["DataConfig"](corpus_dir=str(corpus.absolute()))
    return list(recipe["read_parts"](config, [name], TextConfig()))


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
    pauses: tuple[float, float] = (0.5, 1.5),
    seconds: float = np.inf,
) -> list[Spoken]:
    random, spoken = np.random.default_rng(0), []
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for each in utterances:
            start = file.frames / RATE
            file.write(soundfile.read(each.audio)[0])
            spoken.append(Spoken(each.text, start, file.frames / RATE))
            file.write(random.normal(0, noise, round(RATE * random.uniform(*pauses))))
            if file.frames >= seconds * RATE:
                break
    return spoken


def wer(said: Sequence[str], heard: Sequence[str]) -> float:
    errors = sum(
        Levenshtein.distance(a.split(), b.split()) for a, b in zip(said, heard, strict=True)
    )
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
