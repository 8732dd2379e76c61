"""Choosing a search's weights on the dev sets.

Ranking one search's candidates again is cheap, but only proposes weights. They also decide what a
beam keeps, so a search under those that rank best can be far worse than the first one. Only weights
that have been searched with are therefore chosen.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from asr_core.decoding.candidates import Candidate, Weights, best_candidate

Scored = tuple[Sequence[Candidate], Sequence[int]]
"""An utterance's candidates, and the number of errors in each."""

_GRID = {
    "lm_weight": (0.1, 0.2, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8),
    "word_bonus": (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.5),
    "attention_weight": (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0),
    "ctc_weight": (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0),
}
# A language model of little text misleads a beam at the usual weight, and so is also tried at this.
_WEAK_LM_WEIGHT = 0.2


def tune_weights(
    search: Callable[[list[Weights]], Sequence[Scored]], start: Weights, free: Sequence[str]
) -> Weights:
    """Return the weights under which `search` makes the fewest errors, of four tries at most.

    Args:
        search: Searches the dev sets under the first weights of a grid. It gives each utterance at
            least one candidate.
        start: The weights that are set, and the first values of the others.
        free: The names of the weights to choose.
    """
    errors: dict[Weights, int] = {}

    @cache
    def try_out(weights: Weights) -> Weights:
        """Count the errors under `weights`, and return what their candidates propose instead."""
        grid = weight_grid(weights, free)
        utterances = search(grid)
        errors[weights] = sum(
            counts[candidates.index(best_candidate(candidates, weights))]
            for candidates, counts in utterances
        )
        return choose_weights(utterances, grid)

    starts = [start]
    if "lm_weight" in free:
        starts.append(start._replace(lm_weight=_WEAK_LM_WEIGHT))
    for first in starts:
        proposal = try_out(first)
        try_out(proposal)
    return min(errors, key=errors.__getitem__)


def weight_grid(start: Weights, free: Iterable[str]) -> list[Weights]:
    """Return all combinations of values for the `free` weights, the nearest to `start` first.

    The other weights keep their values from `start`.
    """
    axes = {name: [value] for name, value in start._asdict().items()}
    axes |= {name: list(_GRID[name]) for name in free}
    grid = itertools.starmap(Weights, itertools.product(*axes.values()))
    return sorted(grid, key=lambda weights: math.dist(weights, start))


def choose_weights(utterances: Iterable[Scored], grid: Sequence[Weights]) -> Weights:
    """Return the first weights in `grid` whose best candidates have the fewest errors."""
    matrix = np.array([(1, *weights) for weights in grid]).T
    totals = np.zeros(len(grid), np.int64)
    for candidates, errors in utterances:
        if candidates:
            # Not `@`: if OpenBLAS cannot allocate its buffer under a cap, it ends the process.
            scores = np.einsum("cp,pw->cw", [each.parts for each in candidates], matrix)
            totals += np.array(errors)[scores.argmax(axis=0)]
    return grid[int(totals.argmin())]
