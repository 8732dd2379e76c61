"""The ranking of checkpoints by a validation score."""

from typing import Any, NamedTuple

_RATES = ("wer", "cer", "mer")


class Ranking(NamedTuple):
    """The name of the score that ranks checkpoints, and its direction."""

    by: str = "wer"
    higher_is_better: bool = False

    @classmethod
    def from_state(cls, state: dict[str, Any], by: str | None = None) -> "Ranking":
        """Return the ranking in a checkpoint's `state`, or that for its score named `by`."""
        if by is None or by == "auto":
            by = str(state["best_by"])
        return cls(by, state["best"].get(by, {}).get("higher_is_better", False))

    def sort_key(self, value: float) -> float:
        """Return a key for the score `value` that sorts better scores first."""
        return -value if self.higher_is_better else value

    @property
    def is_percentage(self) -> bool:
        """True if the score is an error rate, in per cent."""
        return self.by in _RATES

    @property
    def label(self) -> str:
        """The score's name as messages print it."""
        return self.by.upper() if self.is_percentage else self.by

    def format_score(self, value: float) -> str:
        """Format the score `value` for a message."""
        return f"{value:.2f} %" if self.is_percentage else f"{value:.4f}"
