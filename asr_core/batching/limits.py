"""A rank's learned memory limits, as checkpoints keep them."""

from dataclasses import dataclass
from typing import Any

from asr_core.batching.budget import Budget


@dataclass
class Limits:
    budgets: dict[str, Budget]
    conditions: dict[str, Any]  # what was learned under others does not hold

    def state_dict(self) -> dict[str, Any]:
        budgets = {name: budget.state_dict() for name, budget in self.budgets.items()}
        return {"conditions": self.conditions, **budgets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["conditions"] == self.conditions:
            for name, budget in self.budgets.items():
                budget.load_state_dict(state[name])
