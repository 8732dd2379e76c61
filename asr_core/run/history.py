"""What the deaths of earlier starts have taught a run. It is kept in `crashes.json`.

A `place` is an update of the plan, a validation, a save or a part of the start. Deaths are counted
by place until the run gets past it. docs/faults.md has the response to each number of them.
"""

import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from asr_core.checkpoint import upgrade
from asr_core.run.incidents import Incident
from asr_core.storage import files

HISTORY = "crashes.json"
VALIDATION, SAVE = "validation", "a save"
PREFLIGHT, PROOF = "the preflight", "the accelerated path's proof"
TRAINING, ACCELERATION = "training", "acceleration"  # with VALIDATION, what a `Hold` may limit
IDLE_AFTER, ONE_BY_ONE_AFTER = 2, 3
_WARY_FOR = 10  # passes
_FIRST_HOLD = {TRAINING: 20, ACCELERATION: 20, VALIDATION: 2000}  # updates
_LONGER, _RELAPSE_WITHIN = 4, 50  # times the last hold


@dataclass
class Note:
    """What a rank is doing."""

    place: str
    step: int = 0  # the last that has been committed
    cost: float = 0.0
    utterance: str | None = None
    idle: bool = False
    computes: bool = True  # whether the place has micro-batches


@dataclass
class Deaths:
    deaths: int = 0
    suspect: str | None = None


@dataclass
class Hold:
    """A limit for so many `updates`, up to the step `until`. By then its cause may have gone."""

    until: int
    updates: int
    ceiling: float = 0.0  # on a micro-batch's cost


@dataclass
class History:
    places: dict[str, Deaths] = field(default_factory=dict)
    isolated: dict[str, float] = field(default_factory=dict)  # each utterance, and since when
    holds: dict[str, Hold] = field(default_factory=dict)
    wary: dict[str, int] = field(default_factory=dict)  # for how many more passes of each place
    unfinished_validations: int = 0  # since one was last finished
    unfinished_at: int | None = None  # the step of the last of those
    save_at: int | None = None

    @classmethod
    def read(cls, path: Path) -> "History":
        saved = upgrade.read_crashes(path)
        steps = (saved["unfinished_at"], saved["save_at"])
        return cls(
            {k: Deaths(int(x["deaths"]), x["suspect"]) for k, x in saved["places"].items()},
            {name: float(since) for name, since in saved["isolated"].items()},
            {
                name: Hold(int(x["until"]), int(x["updates"]), float(x["ceiling"]))
                for name, x in saved["holds"].items()
            },
            {place: int(passes) for place, passes in saved["wary"].items()},
            int(saved["unfinished_validations"]),
            *(None if step is None else int(step) for step in steps),
        )

    def write(self, path: Path) -> None:
        files.write_json(path, asdict(self))

    def hold(self, name: str, step: int) -> Hold | None:
        hold = self.holds.get(name)
        return hold if hold and step < hold.until else None

    def leave_validation(self, step: int) -> None:
        self.unfinished_validations, self.unfinished_at = self.unfinished_validations + 1, step

    def learn(self, note: Note, saved_step: int) -> list[Incident]:
        """From the note of a start that has died. The next one goes on from `saved_step`."""
        place = note.place
        record = self.places.setdefault(place, Deaths())
        record.deaths += 1
        message = f"The last start died in {place} (death {record.deaths} there)."
        incidents = [{"event": "crash", "message": message}]
        # If each start lives as long as that one, a save just before the place comes too late.
        halfway = (saved_step + note.step) // 2
        self.save_at = halfway if halfway > saved_step else None
        if place in (VALIDATION, SAVE, PROOF):
            self.wary[place] = _WARY_FOR
        if place == VALIDATION:
            self.leave_validation(note.step)
        if note.idle:
            self._acquit(place)
        elif note.utterance is not None and note.utterance == record.suspect:
            self._acquit(place)
            self.isolated[note.utterance] = time.time()
            message = f"{note.utterance} kills the process, and is isolated until its file changes."
            incidents.append({"event": "isolated", "utterance": note.utterance, "message": message})
        elif note.computes and place != PREFLIGHT:
            record.suspect = note.utterance
            incidents += self._hold_back(note, record.deaths)
        return incidents

    def _hold_back(self, note: Note, deaths: int) -> list[Incident]:
        if deaths >= IDLE_AFTER and note.place != VALIDATION:
            self._impose(ACCELERATION, note.step)
        if deaths != ONE_BY_ONE_AFTER or not note.cost or note.place == PROOF:
            return []
        work = VALIDATION if note.place == VALIDATION else TRAINING
        hold = self._impose(work, note.step, note.cost / 2)
        message = f"Micro-batches of {work} are half as large up to step {hold.until}."
        return [{"event": "micro_batches_shrunk", "message": message, "ceiling": hold.ceiling}]

    def _impose(self, name: str, step: int, ceiling: float = 0.0) -> Hold:
        """A cause that is still there when a hold ends makes the next one longer."""
        updates, last = _FIRST_HOLD[name], self.holds.get(name)
        if last and step < last.until + _RELAPSE_WITHIN * last.updates:
            updates = last.updates * (_LONGER if step >= last.until else 1)
        self.holds[name] = Hold(step + updates, updates, ceiling)
        return self.holds[name]

    def _acquit(self, place: str) -> None:
        """A pre-emption or an utterance has been the cause, and neither the size nor the path."""
        deaths = self.places.pop(place).deaths
        if deaths > ONE_BY_ONE_AFTER:
            self.holds.pop(VALIDATION if place == VALIDATION else TRAINING, None)
        if place != VALIDATION:
            self.holds.pop(ACCELERATION, None)


def review(exp_dir: Path, folder: Path, saved_step: int) -> tuple[History, list[Incident]]:
    """Fold the last start's notes into the history; return it, and the incidents to report."""
    history, incidents = History(), []
    try:
        history = History.read(exp_dir / HISTORY)
    except FileNotFoundError:
        pass
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        message = f"{HISTORY} is damaged ({error!r}), so the history of crashes starts afresh."
        incidents.append({"event": "damaged_history", "message": message})
    paths = sorted(folder.glob("doing-*"))
    if notes := list(filter(None, map(_read_note, paths))):
        telling = max(notes, key=lambda x: (x.idle, x.utterance is not None, x.cost, x.computes))
        incidents += history.learn(telling, saved_step)
    if incidents:
        history.write(exp_dir / HISTORY)
    for path in paths:
        path.unlink()
    return history, incidents


def _read_note(path: Path) -> Note | None:
    saved: Any = files.read_json_or(path, None)
    try:
        note = Note(**saved)
        is_sound = isinstance(note.place, str) and math.isfinite(note.step + note.cost)
    except TypeError:  # the rank has ended in good order, or the note is damaged
        return None
    return note if is_sound else None
