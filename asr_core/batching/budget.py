"""One rank's knowledge of what fits in its memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asr_core.batching.cost import cost, cost_alone
from asr_core.data.plan import Item

_SHRINK = 0.7
_GROW = 1.2
_FIRST_PATIENCE, _MOST_PATIENCE = 40, 640
_UPDATES_BETWEEN_GROWTHS = 4


@dataclass
class Budget:
    """A limit on a micro-batch's cost. An utterance above it runs alone, with recomputation.

    The limit shrinks at each failure. After `patience` updates that it has cramped, it grows
    step by step until it cramps no more or fails again, which doubles the patience.
    """

    limit: float = math.inf
    largest_fitted: Item | None = None  # the costliest utterance that has ever fitted
    patience: int = _FIRST_PATIENCE
    cramped_updates: int = 0
    growing: bool = False

    def fitted(self, items: Sequence[Item]) -> None:
        known = [self.largest_fitted] if self.largest_fitted else []
        self.largest_fitted = max([*known, *items], key=cost_alone)

    def has_fitted(self, item: Item) -> bool:
        known = self.largest_fitted
        return known is not None and cost_alone(item) <= cost_alone(known)

    def failed(self, items: Sequence[Item]) -> None:
        self.limit = min(self.limit, _SHRINK * cost(items))
        if self.growing:
            self.patience = min(2 * self.patience, _MOST_PATIENCE)
        self.growing, self.cramped_updates = False, 0

    def cramped(self) -> None:
        """An update has succeeded in which the limit forced a split or recomputation."""
        self.cramped_updates += 1
        if self.cramped_updates >= (_UPDATES_BETWEEN_GROWTHS if self.growing else self.patience):
            self.limit *= _GROW
            self.growing, self.cramped_updates = True, 0

    def state_dict(self) -> dict[str, Any]:
        fitted = self.largest_fitted
        return {
            "limit": None if math.isinf(self.limit) else self.limit,
            "largest_fitted": fitted and [fitted.seconds, fitted.characters],
            "patience": self.patience,
            "cramped_updates": self.cramped_updates,
            "growing": self.growing,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.limit = state["limit"] or math.inf
        self.largest_fitted = state["largest_fitted"] and Item(0, *state["largest_fitted"])
        self.patience = state["patience"]
        self.cramped_updates = state["cramped_updates"]
        self.growing = state["growing"]
