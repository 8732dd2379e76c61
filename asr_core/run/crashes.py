"""Breaking crash loops, whose deaths no handler sees: a segfault, or the kernel's OOM killer.

Each rank keeps a file that says what it is doing. The next start reads the files left behind.
"""

import json
import math
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from asr_core.run.history import (
    HISTORY_FILE,
    IDLE_AFTER,
    ONE_BY_ONE_AFTER,
    VALIDATION,
    Activity,
    History,
)

_ACTIVITY_BYTES = 1024
_IDLE_SECONDS = (2.0, 4.0)
_MAX_UNFINISHED_VALIDATIONS = 6  # Five are enough to isolate an utterance that kills.


def place_after_step(step: int) -> str:
    """Return the name of the place between `step` and the next update, in the recipe's loop."""
    return f"the loop after step {step}"


class CrashLog:
    """The activity file of one rank, and the crash history that all ranks share.

    Nothing is written before `open`. `heartbeat` is called while the rank idles.
    """

    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self.step = 0  # the last committed step
        self._heartbeat = heartbeat
        self._history = History()
        self._history_file: Path | None = None
        self._activity_file: int | None = None
        self._place: str | None = None

    def open(self, exp_dir: Path, folder: Path, rank: int, history: History, step: int) -> None:
        """Start recording.

        Args:
            exp_dir: The run's folder, in which rank 0 keeps the history up to date.
            folder: The folder of the ranks' activity files.
            rank: The rank of this process.
            history: The history, as `review` has returned it.
            step: The last committed step.
        """
        self._history = history
        self.step = step
        self._history_file = exp_dir / HISTORY_FILE if rank == 0 else None
        self._activity_file = os.open(folder / f"doing-{rank}", os.O_WRONLY | os.O_CREAT, 0o666)
        self._write_activity(None)

    @property
    def isolated(self) -> dict[str, float]:
        """The Unix time at which each utterance that kills the process was isolated, by id."""
        return self._history.isolated

    def ceiling(self, work: str) -> float:
        """Return the highest cost allowed for a micro-batch of `work`: TRAINING or VALIDATION."""
        limit = self._history.active_limit(work, self.step)
        return limit.ceiling if limit else math.inf

    @property
    def batch_limit_expired(self) -> bool:
        """True if a temporary limit on training or on acceleration ends at this step."""
        limits = self._history.holds
        return any(limits[name].until == self.step for name in limits if name != VALIDATION)

    def limited_until(self, name: str) -> int | None:
        """Return the step at which the limit on `name` ends, or None if none is in force."""
        limit = self._history.active_limit(name, self.step)
        return limit.until if limit else None

    def deaths(self, place: str) -> int:
        """Return how many starts have died in `place` since the run last got past it."""
        record = self._history.places.get(place)
        return record.deaths if record else 0

    def crashed_recently_in(self, place: str) -> bool:
        """Return whether a start has died in `place` lately, even if it was passed since."""
        return place in self._history.wary

    def needs_one_by_one(self, place: str) -> bool:
        """Return whether `place` must run an utterance at a time, to find the one that kills."""
        return self.deaths(place) >= ONE_BY_ONE_AFTER

    def has_suspect(self, place: str) -> bool:
        """Return whether a start has died in `place` even though it ran things one by one."""
        record = self._history.places.get(place)
        return record is not None and record.suspect is not None

    def should_save_before(self, place: str) -> bool:
        """Return whether earlier deaths call for a save before `place`, the next update."""
        return self.deaths(place) > 0 or self.step == self._history.save_at

    def enter(self, place: str) -> None:
        """Record the start of `place`, which runs micro-batches.

        After repeated deaths there, this first idles for a few seconds. A death while idle can only
        be a pre-emption.
        """
        self._place = place
        if self.deaths(place) >= IDLE_AFTER:
            self._write_activity(Activity(place, self.step, idle=True))
            until = time.monotonic() + random.SystemRandom().uniform(*_IDLE_SECONDS)
            while time.monotonic() < until:
                time.sleep(0.1)
                self._heartbeat()
        self.record_micro_batch()

    def record_micro_batch(self, cost: float = 0.0, utterance: str | None = None) -> None:
        """Record the `cost` of the next micro-batch, and its `utterance` if they run one by one."""
        if self._place is not None:
            self._write_activity(Activity(self._place, self.step, cost, utterance))

    def enter_unbatched(self, place: str) -> None:
        """Record the start of `place`, which runs no micro-batches."""
        self._place = None
        self._write_activity(Activity(place, self.step, computes=False))

    def leave(self) -> None:
        """Record the return to the recipe's loop."""
        self.enter_unbatched(place_after_step(self.step))

    def mark_passed(self, *places: str) -> None:
        """Forget the deaths in `places`, since the run has got past them."""
        history = self._history
        has_changed = False
        for place in places:
            if place in history.places or place in history.wary:
                has_changed = True
            history.places.pop(place, None)
            passes_left = history.wary.pop(place, 0)
            if passes_left > 1:
                history.wary[place] = passes_left - 1
            if place == VALIDATION and history.unfinished_validations:
                history.unfinished_validations = 0
                history.unfinished_at = None
                has_changed = True
        if has_changed:
            self._save_history()

    def record_stop_in_validation(self) -> None:
        """Record that this start has been stopped during a validation."""
        self._history.record_unfinished_validation(self.step)
        self._save_history()

    def should_skip_validation(self) -> bool:
        """Return whether to skip this step's validation, as too many starts have ended in one.

        The answer is true only once for each step.
        """
        history = self._history
        is_hopeless = history.unfinished_validations >= _MAX_UNFINISHED_VALIDATIONS
        if not is_hopeless or history.unfinished_at != self.step:
            return False
        history.unfinished_at = None
        self._save_history()
        return True

    def close(self, *, as_death: bool = False) -> None:
        """Stop recording. With `as_death` the activity stays, so the next start counts a crash."""
        if self._activity_file is not None:
            if not as_death:
                self._write_activity(None)
            os.close(self._activity_file)
            self._activity_file = None

    def _save_history(self) -> None:
        if self._history_file:
            with suppress(OSError):  # On a full disk the next start takes needless precautions.
                self._history.write(self._history_file)

    def _write_activity(self, activity: Activity | None) -> None:
        # This is one write of a fixed size. It needs no sync, as the page cache outlives a crash.
        if self._activity_file is not None:
            text = json.dumps(vars(activity) if activity else None)
            with suppress(OSError):  # Some file systems, when full, cannot even overwrite.
                os.pwrite(self._activity_file, text.encode().ljust(_ACTIVITY_BYTES), 0)
