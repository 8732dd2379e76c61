"""Ending crash loops: deaths that no handler sees, such as a segfault or the kernel's OOM killer.

Each rank keeps a note of what it is doing, and the next start reads the notes left behind. A
`place` is an update of the plan, a validation or the preflight. Deaths are counted by place
until the run gets past it:

1. after one, a checkpoint is saved just before the place;
2. after two, the run first idles there for a random time. A death while idle can only be a
   pre-emption, and clears the count;
3. after three, rank 0 alone reads and runs the utterances one at a time. If that works,
   micro-batches stay at half the size that died;
4. an utterance that then kills the process twice in a row is isolated.
"""

import json
import math
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asr_core import files

HISTORY = "crashes.json"
_NOTE_BYTES = 1024
_IDLE_AFTER, _ONE_BY_ONE_AFTER = 2, 3
_IDLE_SECONDS = (2.0, 4.0)


def review(exp_dir: Path, folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Fold the last start's notes into the history; return it, and the incidents to report."""
    history = files.read_json_or(exp_dir / HISTORY, {"places": {}, "isolated": [], "ceiling": None})
    notes = []
    for path in sorted(folder.glob("doing-*")):
        notes.append(files.read_json_or(path, None))
        path.unlink()
    if not (notes := [note for note in notes if note]):
        return history, []
    note = max(notes, key=lambda note: (note["idle"], note["utterance"] is not None, note["cost"]))
    place, utterance = note["place"], note["utterance"]
    record = history["places"].setdefault(place, {"deaths": 0, "cost": 0.0, "suspect": None})
    record["deaths"] += 1
    if record["deaths"] <= _ONE_BY_ONE_AFTER:
        record["cost"] = note["cost"]
    message = f"The last start died in {place} (death {record['deaths']} there)."
    incidents = [{"event": "crash", "message": message}]
    if note["idle"]:
        del history["places"][place]
    elif utterance is not None and utterance == record["suspect"]:
        del history["places"][place]
        history["isolated"].append(utterance)
        message = f"{utterance} kills the process, and is isolated until {HISTORY} is deleted."
        incidents.append({"event": "isolated", "utterance": utterance, "message": message})
    else:
        record["suspect"] = utterance
    files.write_json(exp_dir / HISTORY, history)
    return history, incidents


class CrashLog:
    """One rank's note, and the history that all ranks share. Inert until `open`."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._history: dict[str, Any] = {"places": {}, "isolated": [], "ceiling": None}
        self._history_file: Path | None = None
        self._note_file: int | None = None
        self._place: str | None = None

    def open(self, exp_dir: Path, folder: Path, rank: int, history: dict[str, Any]) -> None:
        self._history = history
        self._history_file = exp_dir / HISTORY if rank == 0 else None
        self._note_file = os.open(folder / f"doing-{rank}", os.O_WRONLY | os.O_CREAT, 0o666)
        self._write(None)

    @property
    def isolated(self) -> list[str]:
        return list(self._history["isolated"])

    @property
    def ceiling(self) -> float:
        """A bound on a micro-batch's cost that never grows back, as trying would be fatal."""
        return self._history["ceiling"] or math.inf

    def deaths(self, place: str) -> int:
        return int(self._history["places"].get(place, {}).get("deaths", 0))

    @property
    def most_deaths(self) -> int:
        return max(map(self.deaths, self._history["places"]), default=0)

    def needs_one_by_one(self, place: str) -> bool:
        return self.deaths(place) >= _ONE_BY_ONE_AFTER

    def enter(self, place: str) -> None:
        self._place = place
        if self.deaths(place) >= _IDLE_AFTER:
            self.note(idle=True)
            until = time.monotonic() + random.SystemRandom().uniform(*_IDLE_SECONDS)
            while time.monotonic() < until:
                time.sleep(0.1)
                self._tick()
        self.note()

    def note(self, cost: float = 0.0, utterance: str | None = None, *, idle: bool = False) -> None:
        if self._place is not None:
            self._write({"place": self._place, "cost": cost, "utterance": utterance, "idle": idle})

    def leave(self) -> None:
        self._place = None
        self._write(None)

    def passed(self, place: str) -> bool:
        """Forget the deaths at `place`; return whether they have lowered the ceiling."""
        was_one_by_one = self.needs_one_by_one(place)
        if (record := self._history["places"].pop(place, None)) is None:
            return False
        if lowered := was_one_by_one and record["cost"] > 0:
            self._history["ceiling"] = min(self.ceiling, record["cost"] / 2)
        if self._history_file:
            files.write_json(self._history_file, self._history)
        return bool(lowered)

    def close(self, *, as_death: bool = False) -> None:
        if self._note_file is not None:
            if not as_death:
                self.leave()
            os.close(self._note_file)
            self._note_file = None

    def _write(self, note: dict[str, Any] | None) -> None:
        # One write of a fixed size, and no sync: the page cache outlives the process.
        if self._note_file is not None:
            os.pwrite(self._note_file, json.dumps(note).encode().ljust(_NOTE_BYTES), 0)
