"""A rank's learned memory limits, as checkpoints keep them."""

from dataclasses import dataclass
from typing import Any

from asr_core.batching.budget import Budget


@dataclass
class Limits:
    """The budgets of a rank's batchers, by name."""

    budgets: dict[str, Budget]
    conditions: dict[str, Any]  # the settings under which the budgets were learned

    def state_dict(self) -> dict[str, Any]:
        """Return the budgets and their conditions, as values that JSON can hold."""
        budgets = {name: budget.state_dict() for name, budget in self.budgets.items()}
        return {"conditions": self.conditions, **budgets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the budgets from `state`, unless they were learned under other conditions."""
        if state["conditions"] == self.conditions:
            for name, budget in self.budgets.items():
                budget.load_state_dict(state[name])
