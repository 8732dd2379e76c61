"""Dividing work among ranks."""

import heapq
from collections.abc import Iterable, Iterator


def least_loaded(costs: Iterable[float], ranks: int) -> Iterator[int]:
    """For each cost in turn, the rank that has the least so far. Give the largest first."""
    loads = [(0.0, rank) for rank in range(ranks)]
    for cost in costs:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        yield rank
