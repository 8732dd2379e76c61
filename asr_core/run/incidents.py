"""Events that happen on one rank, buffered until rank 0 can record them."""

from typing import Any, Protocol

Incident = dict[str, Any]


class Report(Protocol):
    """A function that reports an event, such as `Incidents.report`."""

    def __call__(self, event: str, message: str, **details: Any) -> None: ...


class Incidents:
    """The buffer of one rank's events."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._pending: list[Incident] = []

    def report(self, event: str, message: str, **details: Any) -> None:
        """Add an incident of the kind `event`, with its `message` and further JSON fields."""
        self._pending.append({"event": event, "rank": self._rank, "message": message, **details})

    def take(self) -> list[Incident]:
        """Return the buffered incidents, and empty the buffer."""
        incidents = self._pending
        self._pending = []
        return incidents
