"""One rank's knowledge of what fits in its memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from asr_core.batching.cost import Cost
from asr_core.data.load.plan import Item

_SHRINK = 0.7
_GROW = 1.2
_FIRST_PATIENCE, _MOST_PATIENCE = 40, 640
_UPDATES_BETWEEN_GROWTHS = 4


@dataclass
class Budget:
    """A limit on a micro-batch's cost. An utterance above it runs alone, with recomputation.

    The limit shrinks at each failure. After `patience` updates that it has split, it grows
    step by step until it splits no more or fails again, which doubles the patience.
    """

    cost: Cost = field(compare=False)
    limit: float = math.inf
    largest_fitted: Item | None = None  # the costliest utterance that has ever fitted
    patience: int = _FIRST_PATIENCE
    limited_updates: int = 0
    growing: bool = False

    def fitted(self, items: Sequence[Item]) -> None:
        known = [self.largest_fitted] if self.largest_fitted else []
        self.largest_fitted = max([*known, *items], key=self.cost.alone)

    def has_fitted(self, item: Item) -> bool:
        known = self.largest_fitted
        return known is not None and self.cost.alone(item) <= self.cost.alone(known)

    def failed(self, items: Sequence[Item]) -> None:
        self.limit = min(self.limit, _SHRINK * self.cost.of(items))
        if self.growing:
            self.patience = min(2 * self.patience, _MOST_PATIENCE)
        self.growing, self.limited_updates = False, 0

    def limited(self) -> None:
        """An update has succeeded in which the limit forced a split or recomputation."""
        self.limited_updates += 1
        if self.limited_updates >= (_UPDATES_BETWEEN_GROWTHS if self.growing else self.patience):
            self.limit *= _GROW
            self.growing, self.limited_updates = True, 0

    def double(self) -> None:
        self.limit *= 2

    def state_dict(self) -> dict[str, Any]:
        fitted = self.largest_fitted
        return {
            "limit": None if math.isinf(self.limit) else self.limit,
            "largest_fitted": fitted and [fitted.seconds, fitted.characters],
            "patience": self.patience,
            "cramped_updates": self.limited_updates,
            "growing": self.growing,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.limit = state["limit"] or math.inf
        self.largest_fitted = state["largest_fitted"] and Item(0, *state["largest_fitted"])
        self.patience = state["patience"]
        self.limited_updates = state["cramped_updates"]
        self.growing = state["growing"]
