"""How far a WER can be trusted: resampling utterances, after Bisani and Ney (2004).

Utterances with the same numbers of words and errors are interchangeable, so a tally of those
numbers is all that is kept, however many utterances there are.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tally = Counter[tuple[int, int]]  # The number of utterances with each (words, errors).
MIN_UTTERANCES = 20  # With fewer, intervals are far too narrow.
_RESAMPLES = 10_000
_RESAMPLES_AT_ONCE = 20


class Comparison(NamedTuple):
    """The second system's WER less the first's, in points."""

    difference: float
    interval: tuple[float, float]
    p_value: float  # two-sided


def confidence_interval(tally: Tally) -> tuple[float, float]:
    """Return the 95 % confidence interval of the WER of `tally`, in per cent."""
    return _central_interval(_resample_rates(tally))


def compare(tally: Tally) -> Comparison:
    """Compare two systems by a paired bootstrap.

    The errors in `tally` are each utterance's errors in the second system less those in the first.
    """
    words, errors = np.array(list(tally.values())) @ np.array(list(tally))
    rates = _resample_rates(tally)
    tail = min((rates >= 0).sum(), (rates <= 0).sum())
    p_value = min(1.0, 2 * (1 + tail) / (1 + _RESAMPLES))
    return Comparison(float(100 * errors / max(1, words)), _central_interval(rates), float(p_value))


def _resample_rates(tally: Tally) -> NDArray[np.float64]:
    keys = sorted(tally)
    kinds = np.array(keys)
    counts = np.array([tally[key] for key in keys])
    total = counts.sum()
    shares = counts / total
    random = np.random.RandomState(0)  # NumPy never changes this generator's stream.
    sums = [
        random.multinomial(total, shares, _RESAMPLES_AT_ONCE) @ kinds
        for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE)
    ]
    words, errors = np.concatenate(sums).T
    return 100 * errors / words.clip(min=1)


def _central_interval(rates: NDArray[np.float64]) -> tuple[float, float]:
    low, high = np.percentile(rates, [2.5, 97.5])
    return float(low), float(high)
