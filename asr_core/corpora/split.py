"""Holding a dev set out of the training data."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import filterfalse

from asr_core.corpora.utterance import LeftOut, Listing, Utterance
from asr_core.errors import Refused
from asr_core.seeds import derive_seed

_MAX_UTTERANCES = 2000
_MAX_SPEAKER_SHARE = 1 / 3  # of all utterances


class DrawnListing(Listing):
    """A dev set that was drawn from the training data, and so is nobody's benchmark."""


def split_dev(whole: Listing, fraction: float) -> tuple[Listing, Listing]:
    """Split a listing into a training and a dev set, by speaker where that leaves enough data.

    The choice depends on the speakers and ids alone, and not on the run's seed.

    Args:
        whole: The utterances. They are read only when one of the two parts is.
        fraction: The share to hold out, up to about 2000 utterances.
    """

    @cache
    def get_predicate() -> Callable[[Utterance], bool]:
        return _choose_dev(whole, fraction)

    def is_in_dev(utterance: Utterance | LeftOut) -> bool:
        return isinstance(utterance, Utterance) and get_predicate()(utterance)

    train = Listing(f"{whole.key} train {fraction}", lambda: filterfalse(is_in_dev, whole))
    dev = DrawnListing(f"{whole.key} dev {fraction}", lambda: filter(is_in_dev, whole))
    return train, dev


def _choose_dev(listing: Listing, fraction: float) -> Callable[[Utterance], bool]:
    """Return a function that tells whether an utterance is held out."""
    counts = Counter[str | None]()  # by speaker

    def read_ids() -> Iterator[str]:
        for utterance in listing:
            if isinstance(utterance, Utterance):
                counts[utterance.speaker] += 1
                yield utterance.id

    shuffled_ids = heapq.nsmallest(_MAX_UTTERANCES, read_ids(), key=_shuffle_key)
    total = counts.total()
    if total < 2:
        raise Refused(f"data.train has {total} usable utterances: too few to hold a dev set out.")
    target = min(_MAX_UTTERANCES, max(1, round(fraction * total)))
    known_speakers = {speaker: count for speaker, count in counts.items() if speaker}
    speakers = _choose_speakers(known_speakers, target, total)
    if speakers:
        return lambda utterance: utterance.speaker in speakers
    ids = set(shuffled_ids[:target])
    return lambda utterance: utterance.id in ids


def _choose_speakers(counts: dict[str, int], target: int, total: int) -> set[str]:
    """Return speakers with about `target` utterances, or none if that would cost too much data."""
    chosen = set()
    size = 0
    for speaker in sorted(counts, key=_shuffle_key):
        if size < target and size + counts[speaker] <= min(1.5 * target, total - 1):
            chosen.add(speaker)
            size += counts[speaker]
    if 2 * size >= target:
        return chosen
    others = counts.keys() - chosen
    smallest = min(others, key=lambda speaker: (counts[speaker], speaker), default=None)
    if smallest is not None and counts[smallest] <= _MAX_SPEAKER_SHARE * total:
        return chosen | {smallest}
    return set()


def _shuffle_key(name: str) -> int:
    return derive_seed("dev", name)
