"""How far a WER can be trusted: resampling utterances, after Bisani and Ney (2004).

Utterances with the same numbers of words and errors are interchangeable, so a tally of those
numbers is all that is kept, however many utterances there are.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tally = Counter[tuple[int, int]]  # utterances by (words, errors)
FEWEST_UTTERANCES = 20  # with fewer, intervals are far too narrow
_RESAMPLES, _AT_ONCE = 10_000, 20


class Comparison(NamedTuple):
    """The second system's WER less the first's, in points."""

    difference: float
    interval: tuple[float, float]
    p_value: float  # two-sided


def interval(tally: Tally) -> tuple[float, float]:
    """The 95 % confidence interval of the WER, in per cent."""
    return _middle(_resampled_rates(tally))


def compare(tally: Tally) -> Comparison:
    """`tally` holds each utterance's errors in the second system less those in the first."""
    words, errors = np.array(list(tally.values())) @ np.array(list(tally))
    rates = _resampled_rates(tally)
    rarer = min((rates >= 0).sum(), (rates <= 0).sum())
    p_value = min(1.0, 2 * (1 + rarer) / (1 + _RESAMPLES))
    return Comparison(float(100 * errors / max(1, words)), _middle(rates), float(p_value))


def _resampled_rates(tally: Tally) -> NDArray[np.float64]:
    kinds, counts = map(np.array, zip(*sorted(tally.items()), strict=True))
    random, total = np.random.RandomState(0), counts.sum()  # its stream never changes
    shares = counts / total
    draws = (random.multinomial(total, shares, _AT_ONCE) for _ in range(_RESAMPLES // _AT_ONCE))
    words, errors = np.concatenate([each @ kinds for each in draws]).T
    return 100 * errors / words.clip(min=1)


def _middle(rates: NDArray[np.float64]) -> tuple[float, float]:
    low, high = np.percentile(rates, [2.5, 97.5])
    return float(low), float(high)
