"""The error rate by which a run is judged."""

from itertools import chain

from asr_core.data.manifest import Manifest
from asr_core.scoring.rates import Rate, rate_for


def rate_of(*sets: Manifest) -> Rate:
    return rate_for(chain.from_iterable(each.some_texts() for each in sets))
