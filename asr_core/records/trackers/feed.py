"""The steps of a run, read from its records while it writes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asr_core.records.curves import name_update_points, name_validation_points
from asr_core.records.journal import EVENTS, METRICS, parse_record


class Step(NamedTuple):
    """All points of one update, with the seconds that training has taken up to it."""

    number: int
    seconds: float
    points: dict[str, float]


class Feed:
    """The steps in `exp_dir` that come after `last_sent`, each once and in order.

    A step is held back until it is validated or the next one is there. A tracker then gets all its
    points at once, and the last step that it has tells where to go on.
    """

    def __init__(self, exp_dir: Path, last_sent: int) -> None:
        self._updates = _Tail(exp_dir / METRICS)
        self._events = _Tail(exp_dir / EVENTS)
        self._last_sent = last_sent
        self._seconds = 0.0
        self._held: Step | None = None
        self._scores: dict[int, dict[str, float]] = {}  # by step

    def read(self) -> Iterator[Step]:
        """Yield the steps that have become complete since the last call."""
        for metrics in self._updates.read():
            self._seconds += metrics["wall_seconds"]
            if metrics["step"] <= self._last_sent:
                continue
            if self._held:
                self._read_scores()  # They were written before this line was.
                yield self._release(self._held)
            self._held = Step(metrics["step"], self._seconds, name_update_points(metrics))
        self._read_scores()
        if self._held and self._held.number in self._scores:
            yield self._release(self._held)

    def _read_scores(self) -> None:
        for event in self._events.read():
            if event.get("event") == "validation" and event["step"] > self._last_sent:
                self._scores[event["step"]] = name_validation_points(event)

    def _release(self, step: Step) -> Step:
        self._held = None
        self._last_sent = step.number
        return step._replace(points=step.points | self._scores.pop(step.number, {}))


class _Tail:
    """A file of JSON Lines that is still growing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def read(self) -> Iterator[dict[str, Any]]:
        with self._path.open("rb") as file:
            file.seek(self._position)
            while (line := file.readline()).endswith(b"\n"):
                self._position += len(line)
                record = parse_record(line)
                if record is not None:
                    yield record
