"""The micro-batch limit that one rank learns from its OOMs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from asr_core.batching.cost import Cost
from asr_core.data.load.plan import Item

_SHRINK_FACTOR = 0.7
_GROWTH_FACTOR = 1.2
_FIRST_PATIENCE = 40
_MAX_PATIENCE = 640
_UPDATES_BETWEEN_GROWTHS = 4


@dataclass
class Budget:
    """A limit on a micro-batch's cost. An utterance above it runs alone, with recomputation.

    The limit shrinks at each OOM. Once it has split `patience` updates, it grows step by step until
    it splits no more or there is another OOM, which doubles the patience.
    """

    cost: Cost = field(compare=False)
    limit: float = math.inf
    largest_fitted: Item | None = None  # the costliest utterance that has ever fitted
    patience: int = _FIRST_PATIENCE
    limited_updates: int = 0
    growing: bool = False

    def record_fit(self, items: Sequence[Item]) -> None:
        """Remember that the utterances of `items` have fitted."""
        known = [self.largest_fitted] if self.largest_fitted else []
        self.largest_fitted = max([*known, *items], key=self.cost.of_item)

    def has_fitted(self, item: Item) -> bool:
        """Return whether an utterance that costs as much as `item` has ever fitted."""
        known = self.largest_fitted
        return known is not None and self.cost.of_item(item) <= self.cost.of_item(known)

    def record_failure(self, items: Sequence[Item]) -> None:
        """Shrink the limit below the cost of `items`, a micro-batch that ran out of memory."""
        self.limit = min(self.limit, _SHRINK_FACTOR * self.cost.of(items))
        if self.growing:
            self.patience = min(2 * self.patience, _MAX_PATIENCE)
        self.growing = False
        self.limited_updates = 0

    def record_split(self) -> None:
        """Count an update without an OOM in which the limit forced a split or recomputation."""
        self.limited_updates += 1
        if self.limited_updates >= (_UPDATES_BETWEEN_GROWTHS if self.growing else self.patience):
            self.limit *= _GROWTH_FACTOR
            self.growing = True
            self.limited_updates = 0

    def double(self) -> None:
        """Double the limit."""
        self.limit *= 2

    def state_dict(self) -> dict[str, Any]:
        """Return what has been learned, as values that JSON can hold."""
        fitted = self.largest_fitted
        return {
            "limit": None if math.isinf(self.limit) else self.limit,
            "largest_fitted": [fitted.seconds, fitted.characters] if fitted else None,
            "patience": self.patience,
            "cramped_updates": self.limited_updates,
            "growing": self.growing,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state_dict` has returned."""
        self.limit = state["limit"] or math.inf
        fitted = state["largest_fitted"]
        self.largest_fitted = Item(0, *fitted) if fitted else None
        self.patience = state["patience"]
        self.limited_updates = state["cramped_updates"]
        self.growing = state["growing"]
