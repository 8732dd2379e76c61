"""Dividing work among ranks."""

import heapq
from collections.abc import Iterable, Iterator


def least_loaded(costs: Iterable[float], ranks: int) -> Iterator[int]:
    """Yield, for each of `costs` in turn, which of the `ranks` has the lowest load so far.

    The result is best balanced if the costs come in descending order.
    """
    loads = [(0.0, rank) for rank in range(ranks)]
    for cost in costs:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        yield rank
