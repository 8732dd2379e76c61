"""Hypotheses with the parts of their scores, and the grid search for the weights of those parts."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Weights(NamedTuple):
    """The weights of a score's parts, relative to the acoustic one and named as in `decode.*`."""

    lm_weight: float = 0.5
    word_bonus: float = 0.0
    attention_weight: float = 1.0
    ctc_weight: float = 0.5


class Emission(NamedTuple):
    """The encoder frame at which a token was emitted, and the token's log probability there."""

    frame: int
    log_prob: float
    frames: int = 1  # how long the token lasts, if the search knows that


class Candidate(NamedTuple):
    """An entry of an n-best list, with the unweighted parts of its score as natural logarithms.

    Attributes:
        text: The hypothesis.
        acoustic: Its log probability, with the bonus for hotwords.
        lm: The language model's score.
        words: The number of its words, for `decode.word_bonus`.
        attention: The attention decoder's score.
        tokens: Its tokens.
        emissions: An `Emission` for each token, or none if the search does not know them.
        ctc: CTC's score for a transducer's candidate.
    """

    text: str
    acoustic: float
    lm: float = 0.0
    words: int = 0
    attention: float = 0.0
    tokens: tuple[int, ...] = ()
    emissions: tuple[Emission, ...] = ()
    ctc: float = 0.0

    @property
    def parts(self) -> tuple[float, ...]:
        """The acoustic score, and then the other parts in the order of `Weights`."""
        return self.acoustic, self.lm, self.words, self.attention, self.ctc

    def total(self, weights: Weights) -> float:
        """Return the score under `weights`."""
        return sum(w * part for w, part in zip((1, *weights), self.parts, strict=True))


_GRID = {
    "lm_weight": (0.1, 0.2, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8),
    "word_bonus": (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.5),
    "attention_weight": (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0),
    "ctc_weight": (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0),
}


def best_candidate(candidates: Sequence[Candidate], weights: Weights) -> Candidate:
    """Return the best of `candidates` under `weights`, or an empty one if there are none."""
    return max(candidates, key=lambda each: each.total(weights), default=Candidate("", 0.0))


def best_text(candidates: Sequence[Candidate], weights: Weights) -> str:
    """Return the text of the best of `candidates` under `weights`."""
    return best_candidate(candidates, weights).text


def weight_grid(start: Weights, free: Iterable[str]) -> list[Weights]:
    """Return all combinations of values for the `free` weights, the nearest to `start` first.

    The other weights keep their values from `start`.
    """
    axes = {name: [value] for name, value in start._asdict().items()}
    axes |= {name: list(_GRID[name]) for name in free}
    grid = itertools.starmap(Weights, itertools.product(*axes.values()))
    return sorted(grid, key=lambda weights: math.dist(weights, start))


def choose_weights(
    utterances: Iterable[tuple[Sequence[Candidate], Sequence[int]]], grid: Sequence[Weights]
) -> Weights:
    """Return the first weights in `grid` that give the fewest errors.

    `utterances` yields the candidates of each utterance, and the number of errors in each
    candidate.
    """
    matrix = np.array([(1, *weights) for weights in grid]).T
    totals = np.zeros(len(grid), np.int64)
    for candidates, errors in utterances:
        if candidates:
            # Not `@`: if OpenBLAS cannot allocate its buffer under a cap, it ends the process.
            scores = np.einsum("cp,pw->cw", [each.parts for each in candidates], matrix)
            totals += np.array(errors)[scores.argmax(axis=0)]
    return grid[int(totals.argmin())]
