"""The crashes of a run's earlier starts, and the precautions that follow from them.

A `place` is an update of the plan, a validation, a save or a part of the start-up. Deaths are
counted by place until the run gets past it. docs/reference/faults.md has the responses.

The field names of the dataclasses here are the keys of stored files.
"""

import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from asr_core.checkpoint import upgrade
from asr_core.run.incidents import Incident
from asr_core.storage import files

HISTORY_FILE = "crashes.json"

# These are the places that recur, or that are no update.
VALIDATION = "validation"
SAVE = "a save"
PREFLIGHT = "the preflight"
PROOF = "the accelerated path's proof"

# A temporary limit applies to one of these, or to VALIDATION.
TRAINING = "training"
ACCELERATION = "acceleration"

IDLE_AFTER = 2  # deaths in one place
ONE_BY_ONE_AFTER = 3  # deaths in one place
_PRECAUTION_PASSES = 10
_FIRST_LIMIT_UPDATES = {TRAINING: 20, ACCELERATION: 20, VALIDATION: 2000}
_BACKOFF_FACTOR = 4
_RELAPSE_WITHIN = 50  # times the length of the last limit


@dataclass
class Activity:
    """A rank's record of what it is doing, which outlives a crash."""

    place: str
    step: int = 0  # the last committed step
    cost: float = 0.0  # of the current micro-batch
    utterance: str | None = None  # known only while utterances run one by one
    idle: bool = False
    computes: bool = True  # whether the place has micro-batches


@dataclass
class CrashCount:
    """The deaths in one place."""

    deaths: int = 0
    suspect: str | None = None  # the utterance that ran alone at the last death


@dataclass
class TemporaryLimit:
    """A restriction that lasts for so many `updates`, up to the step `until`.

    It expires because its cause may have gone by then.
    """

    until: int
    updates: int
    ceiling: float = 0.0  # the highest cost that a micro-batch may have


@dataclass
class History:
    """The contents of `crashes.json`."""

    places: dict[str, CrashCount] = field(default_factory=dict)
    isolated: dict[str, float] = field(default_factory=dict)  # Unix time, by utterance id
    holds: dict[str, TemporaryLimit] = field(default_factory=dict)
    wary: dict[str, int] = field(default_factory=dict)  # passes left with precautions, by place
    unfinished_validations: int = 0  # since one was last finished
    unfinished_at: int | None = None  # the step of the last of those
    save_at: int | None = None  # a step at which to make an extra save

    @classmethod
    def read(cls, path: Path) -> "History":
        """Load the file at `path`. Damage raises an error that `review_last_start` catches."""
        saved = upgrade.read_crashes(path)
        return cls(
            places={
                place: CrashCount(int(count["deaths"]), count["suspect"])
                for place, count in saved["places"].items()
            },
            isolated={name: float(since) for name, since in saved["isolated"].items()},
            holds={
                name: TemporaryLimit(
                    int(each["until"]), int(each["updates"]), float(each["ceiling"])
                )
                for name, each in saved["holds"].items()
            },
            wary={place: int(passes) for place, passes in saved["wary"].items()},
            unfinished_validations=int(saved["unfinished_validations"]),
            unfinished_at=_int_or_none(saved["unfinished_at"]),
            save_at=_int_or_none(saved["save_at"]),
        )

    def write(self, path: Path) -> None:
        """Store the history at `path`, atomically."""
        files.write_json(path, asdict(self))

    def active_limit(self, name: str, step: int) -> TemporaryLimit | None:
        """Return the temporary limit on `name` that is in force at `step`, if there is one."""
        limit = self.holds.get(name)
        return limit if limit and step < limit.until else None

    def record_unfinished_validation(self, step: int) -> None:
        """Count a start that has ended during the validation of `step`."""
        self.unfinished_validations += 1
        self.unfinished_at = step

    def record_crash(self, activity: Activity, saved_step: int) -> list[Incident]:
        """Count a death during `activity`, choose precautions, and return incidents to report.

        `saved_step` is the step of the checkpoint from which the run resumes.
        """
        place = activity.place
        record = self.places.setdefault(place, CrashCount())
        record.deaths += 1
        message = f"The last start died in {place} (death {record.deaths} there)."
        incidents = [{"event": "crash", "message": message}]
        # If each start lives as long as that one, a save just before the place comes too late.
        halfway = (saved_step + activity.step) // 2
        self.save_at = halfway if halfway > saved_step else None
        if place in (VALIDATION, SAVE, PROOF):
            self.wary[place] = _PRECAUTION_PASSES
        if place == VALIDATION:
            self.record_unfinished_validation(activity.step)
        if activity.idle:
            self._clear(place)
        elif activity.utterance is not None and activity.utterance == record.suspect:
            self._clear(place)
            self.isolated[activity.utterance] = time.time()
            name = activity.utterance
            message = f"{name} kills the process, and is isolated until its file changes."
            incidents.append({"event": "isolated", "utterance": name, "message": message})
        elif activity.computes and place != PREFLIGHT:
            record.suspect = activity.utterance
            incidents += self._impose_limits(activity, record.deaths)
        return incidents

    def _impose_limits(self, activity: Activity, deaths: int) -> list[Incident]:
        if deaths >= IDLE_AFTER and activity.place != VALIDATION:
            self._impose_limit(ACCELERATION, activity.step)
        if deaths != ONE_BY_ONE_AFTER or not activity.cost or activity.place == PROOF:
            return []
        work = VALIDATION if activity.place == VALIDATION else TRAINING
        limit = self._impose_limit(work, activity.step, activity.cost / 2)
        message = f"Micro-batches of {work} are half as large up to step {limit.until}."
        return [{"event": "micro_batches_shrunk", "message": message, "ceiling": limit.ceiling}]

    def _impose_limit(self, name: str, step: int, ceiling: float = 0.0) -> TemporaryLimit:
        """Start a limit, which is longer than the last one if the cause has outlasted that."""
        updates = _FIRST_LIMIT_UPDATES[name]
        last = self.holds.get(name)
        if last and step < last.until + _RELAPSE_WITHIN * last.updates:
            updates = last.updates * (_BACKOFF_FACTOR if step >= last.until else 1)
        self.holds[name] = TemporaryLimit(step + updates, updates, ceiling)
        return self.holds[name]

    def _clear(self, place: str) -> None:
        """Forget the deaths in `place` and lift their limits.

        The cause was a pre-emption or one utterance, so neither the batch size nor the accelerated
        path is to blame.
        """
        deaths = self.places.pop(place).deaths
        if deaths > ONE_BY_ONE_AFTER:
            self.holds.pop(VALIDATION if place == VALIDATION else TRAINING, None)
        if place != VALIDATION:
            self.holds.pop(ACCELERATION, None)


def review_last_start(
    exp_dir: Path, folder: Path, saved_step: int
) -> tuple[History, list[Incident]]:
    """Add the last start's crash, if any, to the history. Return it and the incidents to report.

    Args:
        exp_dir: The run's folder, which holds `crashes.json`.
        folder: The folder of the ranks' activity files. They are deleted.
        saved_step: The step of the checkpoint from which the run resumes.
    """
    history = History()
    incidents: list[Incident] = []
    try:
        history = History.read(exp_dir / HISTORY_FILE)
    except FileNotFoundError:
        pass
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        message = f"{HISTORY_FILE} is damaged ({error!r}), so the history of crashes starts afresh."
        incidents.append({"event": "damaged_history", "message": message})
    paths = sorted(folder.glob("doing-*"))
    activities = [each for each in map(_read_activity, paths) if each is not None]
    if activities:
        # It is unknown which rank died first, so take the activity that says most about the cause.
        chosen = max(
            activities, key=lambda x: (x.idle, x.utterance is not None, x.cost, x.computes)
        )
        incidents += history.record_crash(chosen, saved_step)
    if incidents:
        history.write(exp_dir / HISTORY_FILE)
    for path in paths:
        path.unlink()
    return history, incidents


def _read_activity(path: Path) -> Activity | None:
    saved: Any = files.read_json_or(path, None)
    try:
        activity = Activity(**saved)
        is_valid = isinstance(activity.place, str) and math.isfinite(activity.step + activity.cost)
    except TypeError:  # The rank has ended cleanly, or the file is damaged.
        return None
    return activity if is_valid else None


def _int_or_none(value: Any) -> int | None:
    return None if value is None else int(value)
