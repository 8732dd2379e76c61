"""Which validation score makes a checkpoint the best."""

from typing import Any, NamedTuple

_RATES = ("wer", "cer", "mer")


class Ranking(NamedTuple):
    by: str = "wer"
    higher_is_better: bool = False

    @classmethod
    def of(cls, state: dict[str, Any], by: str | None = None) -> "Ranking":
        """That of a checkpoint's state, unless `by` names another of its scores."""
        if by in (None, "auto"):
            by = state["best_by"]
        assert by is not None
        return cls(by, state["best"].get(by, {}).get("higher_is_better", False))

    def badness(self, value: float) -> float:
        return -value if self.higher_is_better else value

    @property
    def is_percentage(self) -> bool:
        return self.by in _RATES

    @property
    def label(self) -> str:
        return self.by.upper() if self.is_percentage else self.by

    def show(self, value: float) -> str:
        return f"{value:.2f} %" if self.is_percentage else f"{value:.4f}"
