"""The error rate by which a run is judged."""

import logging
from itertools import chain

from asr_core.data.manifest import Manifest
from asr_core.scoring.rates import WER, Rate, rate_for
from asr_core.text import TextConfig

log = logging.getLogger(__name__)


def rate_of(*sets: Manifest) -> Rate:
    return rate_for(chain.from_iterable(each.some_texts() for each in sets))


def rate_for_validation(dev: Manifest, text: TextConfig) -> Rate:
    """A run keeps the scores that it began with, or its best so far could not be compared."""
    rate = rate_of(dev)
    if text.rules == 1 and rate != WER:
        log.warning(
            "The dev set is in a script without spaces, where WER says little. This run keeps its "
            "scores; train.best_by=cer ranks its checkpoints by characters."
        )
        return WER
    return rate
