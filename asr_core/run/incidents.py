"""What has happened to one rank, kept until rank 0 can record it."""

from typing import Any, Protocol

Incident = dict[str, Any]


class Report(Protocol):
    def __call__(self, event: str, message: str, **details: Any) -> None: ...


class Incidents:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._waiting: list[Incident] = []

    def report(self, event: str, message: str, **details: Any) -> None:
        self._waiting.append({"event": event, "rank": self._rank, "message": message, **details})

    def take(self) -> list[Incident]:
        incidents, self._waiting = self._waiting, []
        return incidents
