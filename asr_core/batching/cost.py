"""What utterances cost in memory and time, and dividing them up by that cost.

The unit is about one second of short audio. Only ratios matter, since limits are learned.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence

from asr_core.data.plan import Item

_ATTENTION_SECONDS = 30.0  # at about this length attention takes as much as all the rest
_SECONDS_PER_CHARACTER = 0.005


def cost(items: Sequence[Item]) -> float:
    """The cost of one padded batch."""
    seconds = max(item.seconds for item in items)
    return len(items) * _padded_cost(seconds, max(item.characters for item in items))


def cost_alone(item: Item) -> float:
    return _padded_cost(item.seconds, item.characters)


def share_out(items: Sequence[Item], ranks: int) -> list[list[Item]]:
    """Shares of about equal cost, each with its costliest item first.

    The costliest item left goes to the least loaded rank.
    """
    shares: list[list[Item]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for item in costliest_first(items):
        load, rank = loads[0]
        shares[rank].append(item)
        heapq.heapreplace(loads, (load + cost_alone(item), rank))
    return shares


def costliest_first(items: Iterable[Item]) -> list[Item]:
    return sorted(items, key=lambda item: (-cost_alone(item), item.row))


def micro_batches(
    items: Sequence[Item], max_cost: float, max_seconds: float
) -> Iterator[list[Item]]:
    while batch := first_micro_batch(items, max_cost, max_seconds):
        yield batch
        items = items[len(batch) :]


def first_micro_batch(items: Sequence[Item], max_cost: float, max_seconds: float) -> list[Item]:
    """As many of the leading `items` as stay within both bounds when padded; one at least."""
    seconds, characters = 0.0, 0
    for count, item in enumerate(items, 1):
        seconds, characters = max(seconds, item.seconds), max(characters, item.characters)
        if count * seconds > max_seconds or count * _padded_cost(seconds, characters) > max_cost:
            return list(items[: max(1, count - 1)])
    return list(items)


def _padded_cost(seconds: float, characters: int) -> float:
    length = seconds + _SECONDS_PER_CHARACTER * characters
    return length * (1 + length / _ATTENTION_SECONDS)
