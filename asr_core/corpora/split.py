"""Holding a dev set out of the training data."""

import heapq
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import filterfalse

from asr_core.corpora.utterance import LeftOut, Listing, Utterance
from asr_core.errors import Refused
from asr_core.seeds import derive_seed

_MOST_UTTERANCES = 2000
_MOST_OF_THE_DATA = 1 / 3
_shuffled = partial(derive_seed, "dev")


class DrawnListing(Listing):
    """A dev set that was drawn from the training data, and so is nobody's benchmark."""


def split_dev(whole: Listing, fraction: float) -> tuple[Listing, Listing]:
    """(train, dev). The choice depends on the speakers and ids alone, not on the run's seed."""

    @cache
    def is_held_out() -> Callable[[Utterance], bool]:
        return _choose(whole, fraction)

    def is_in_dev(each: Utterance | LeftOut) -> bool:
        return isinstance(each, Utterance) and is_held_out()(each)

    train = Listing(f"{whole.key} train {fraction}", lambda: filterfalse(is_in_dev, whole))
    dev = DrawnListing(f"{whole.key} dev {fraction}", lambda: filter(is_in_dev, whole))
    return train, dev


def _choose(whole: Listing, fraction: float) -> Callable[[Utterance], bool]:
    sizes = Counter[str | None]()

    def counted(each: Utterance) -> str:
        sizes[each.speaker] += 1
        return each.id

    ids = (counted(each) for each in whole if isinstance(each, Utterance))
    drawn = heapq.nsmallest(_MOST_UTTERANCES, ids, key=_shuffled)
    if (total := sizes.total()) < 2:
        raise Refused(f"data.train has {total} usable utterances: too few to hold a dev set out.")
    wanted = min(_MOST_UTTERANCES, max(1, round(fraction * total)))
    if speakers := _speakers({name: n for name, n in sizes.items() if name}, wanted, total):
        return lambda each: each.speaker in speakers
    chosen = set(drawn[:wanted])
    return lambda each: each.id in chosen


def _speakers(sizes: dict[str, int], wanted: int, total: int) -> set[str]:
    """Whole speakers with about `wanted` utterances; none if that would cost too much data."""
    chosen, count = set(), 0
    for name in sorted(sizes, key=_shuffled):
        if count < wanted and count + sizes[name] <= min(1.5 * wanted, total - 1):
            chosen.add(name)
            count += sizes[name]
    if 2 * count < wanted and (others := sizes.keys() - chosen):
        smallest = min(others, key=lambda name: (sizes[name], name))
        fits = sizes[smallest] <= _MOST_OF_THE_DATA * total
        return chosen | {smallest} if fits else set()
    return chosen if 2 * count >= wanted else set()
