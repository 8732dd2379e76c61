"""Ending crash loops: deaths that no handler sees, such as a segfault or the kernel's OOM killer.

Each rank keeps a note of what it is doing, and the next start learns from the notes left behind.
"""

import json
import math
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from asr_core.run.history import HISTORY, IDLE_AFTER, ONE_BY_ONE_AFTER, VALIDATION, History, Note

_NOTE_BYTES = 1024
_IDLE_SECONDS = (2.0, 4.0)
_MOST_UNFINISHED_VALIDATIONS = 6  # five are enough to isolate an utterance that kills


def after_step(step: int) -> str:
    """The place of whatever the recipe does between two updates."""
    return f"the loop after step {step}"


class CrashLog:
    """One rank's note, and the history that all ranks share. Inert until `open`."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self.step = 0  # the last that has been committed
        self._tick, self._history = tick, History()
        self._history_file: Path | None = None
        self._note_file: int | None = None
        self._place: str | None = None

    def open(self, exp_dir: Path, folder: Path, rank: int, history: History, step: int) -> None:
        self._history, self.step = history, step
        self._history_file = exp_dir / HISTORY if rank == 0 else None
        self._note_file = os.open(folder / f"doing-{rank}", os.O_WRONLY | os.O_CREAT, 0o666)
        self._write(None)

    @property
    def isolated(self) -> dict[str, float]:
        """Each utterance, and since when."""
        return self._history.isolated

    def ceiling(self, work: str) -> float:
        """A bound on the cost of a micro-batch of TRAINING or of VALIDATION."""
        hold = self._history.hold(work, self.step)
        return hold.ceiling if hold else math.inf

    @property
    def has_a_hold_ended(self) -> bool:
        """Just now, and one on the updates."""
        holds = self._history.holds
        return any(holds[name].until == self.step for name in holds.keys() - {VALIDATION})

    def held_until(self, name: str) -> int | None:
        hold = self._history.hold(name, self.step)
        return hold.until if hold else None

    def deaths(self, place: str) -> int:
        record = self._history.places.get(place)
        return record.deaths if record else 0

    def is_wary_of(self, place: str) -> bool:
        """Whether a start has died there lately, even if the run has got past it since."""
        return place in self._history.wary

    def needs_one_by_one(self, place: str) -> bool:
        return self.deaths(place) >= ONE_BY_ONE_AFTER

    def wants_save_before(self, place: str) -> bool:
        """Given the place of the next update."""
        has_killed = self.deaths(place) or self.deaths(after_step(self.step + 1))
        return bool(has_killed) or self.step == self._history.save_at

    def enter(self, place: str) -> None:
        """Work with micro-batches. A death while idle can only be a pre-emption."""
        self._place = place
        if self.deaths(place) >= IDLE_AFTER:
            self._write(Note(place, self.step, idle=True))
            until = time.monotonic() + random.SystemRandom().uniform(*_IDLE_SECONDS)
            while time.monotonic() < until:
                time.sleep(0.1)
                self._tick()
        self.note()

    def note(self, cost: float = 0.0, utterance: str | None = None) -> None:
        if self._place is not None:
            self._write(Note(self._place, self.step, cost, utterance))

    def turn_to(self, place: str) -> None:
        """Work without micro-batches."""
        self._place = None
        self._write(Note(place, self.step, computes=False))

    def leave(self) -> None:
        self.turn_to(after_step(self.step))

    def passed(self, *places: str) -> None:
        """Forget the deaths there."""
        history, has_changed = self._history, False
        for place in places:
            has_changed |= history.places.pop(place, None) is not None or place in history.wary
            if (passes := history.wary.pop(place, 0)) > 1:
                history.wary[place] = passes - 1
            if place == VALIDATION and history.unfinished_validations:
                history.unfinished_validations, history.unfinished_at, has_changed = 0, None, True
        if has_changed:
            self._store()

    def stop_in_validation(self) -> None:
        self._history.leave_validation(self.step)
        self._store()

    def gives_up_validation(self) -> bool:
        """Whether that of this step, which the last start has left, has cost starts enough."""
        history = self._history
        is_hopeless = history.unfinished_validations >= _MOST_UNFINISHED_VALIDATIONS
        if not is_hopeless or history.unfinished_at != self.step:
            return False
        history.unfinished_at = None
        self._store()
        return True

    def close(self, *, as_death: bool = False) -> None:
        if self._note_file is not None:
            if not as_death:
                self._write(None)
            os.close(self._note_file)
            self._note_file = None

    def _store(self) -> None:
        if self._history_file:
            with suppress(OSError):  # on a full disk; the next start is then warier than need be
                self._history.write(self._history_file)

    def _write(self, note: Note | None) -> None:
        # One write of a fixed size, and no sync: the page cache outlives the process.
        if self._note_file is not None:
            text = json.dumps(note and vars(note))
            with suppress(OSError):  # some file systems have no room even to overwrite
                os.pwrite(self._note_file, text.encode().ljust(_NOTE_BYTES), 0)
