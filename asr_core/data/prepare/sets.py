"""The sets in `prepared_dir`: finding the right one, or making it.

The same inputs give another set once audio has gone or turned up. So a folder is named
`<label>-<key of the inputs>.<fingerprint>`, and is only ever replaced by the same utterances.
"""

import glob
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asr_core.corpora.utterance import LeftOut, Utterance
from asr_core.data import manifest
from asr_core.data.cuts import Cut
from asr_core.data.manifest import CUTS, INFO, DamagedSet, Manifest
from asr_core.data.prepare import commands, indexing, recordings
from asr_core.data.prepare.cut_maker import NOT_OPENED, OUTSIDE, CutMaker
from asr_core.data.prepare.dataset_records import DatasetRecord, InitialDatasets
from asr_core.errors import Refused
from asr_core.storage import cache, files

log = logging.getLogger(__name__)
TOO_LONG = "too_long.json"
_MOST_PASSES = 3
_LABEL_BYTES = 190
_FIELDS_OF_AUDIO = {"recording", "start", "duration", "channel"}


@dataclass
class Sets:
    """Those that have been, or can be, made of one list of utterances."""

    root: Path
    name: str
    key: str  # of the inputs
    utterances: Iterable[Utterance | LeftOut]
    keeps: Callable[[float], bool]
    keeps_parts: bool = False
    _damaged: dict[Path, str] = field(default_factory=dict)

    def for_training(self, run: InitialDatasets | None, retry_seconds: float) -> Manifest:
        """Return the set that `run` began with, if today's manifests give it; else today's."""
        if run and run.keeps_train:
            pin = run.pins.get("train") or record_by_fingerprint(self.root, run.fingerprint)
            if pin and (found := self.pinned(pin, retry_seconds)):
                return found
        return self.current()

    def for_validation(
        self, run: InitialDatasets | None, retry_seconds: float
    ) -> tuple[Manifest, DatasetRecord]:
        """Return the set to validate on now, and the one that the run is to remember."""
        found = None
        if run and run.keeps_dev and (pin := run.pins.get("dev")):
            try:
                found = self.pinned(pin, retry_seconds)
            except AudioAway as away:
                log.warning(f"{away.cause} It is done without, until a start finds it back.")
                return self.current(), pin
        elif run and run.keeps_dev:
            found = self.oldest()
        found = found or self.current()
        return found, record_of(found)

    def current(self) -> Manifest:
        """The set that has all the audio which can be read now, as it is now."""
        if found := self._find_current():
            return found
        try:
            with cache.writing(self._stem, self._why()):
                return self._find_current() or self._make_current()
        except cache.Unwritable as refusal:
            usable = (x for x in self._whole(self._folders()) if _change(x) != "replaced")
            if (found := next(usable, None)) is None:
                raise
            log.warning(
                f"{self.name}: audio that has turned up stays left out, and audio that has gone "
                f"stays listed. {refusal}"
            )
            return found

    def oldest(self) -> Manifest | None:
        """The best guess for a run that has not recorded its set."""
        return next(self._whole(sorted(self._folders(), key=_time_made)), None)

    def pinned(self, pin: DatasetRecord, retry_seconds: float) -> Manifest | None:
        """That very set, with today's paths; None if today's manifests give another.

        Raises `AudioAway` if it must be made again, and some of its audio cannot be read.
        """
        if found := self._find_pinned(pin):
            return self._reported(found)
        if (other := next(self._whole(self._folders()), None)) and (
            record_of(other).listed != pin.listed or not os.access(self.root, os.W_OK)
        ):
            return None
        with cache.writing(self._stem, self._why()):
            found = self._find_pinned(pin) or self._make_pinned(pin, retry_seconds)
        return found and self._reported(found)

    def cut_maker(self, known: Mapping[str, Cut] | None = None) -> CutMaker:
        return CutMaker(self.root / commands.FOLDER, keeps_parts=self.keeps_parts, known=known)

    @property
    def flag(self) -> str:
        """The one that makes a run take this set as it is today."""
        return "reset_dataloader" if self.name == "train" else "reset_meters"

    @property
    def _stem(self) -> Path:
        return self.root / f"{_label(self.name)}-{self.key}"

    def _folders(self) -> list[Path]:
        """Those that lack the least come first."""
        pattern = re.compile(rf"{re.escape(self._stem.name)}\.[0-9a-f]+")
        folders = [self.root / x for x in sorted(os.listdir(self.root)) if pattern.fullmatch(x)]
        return sorted(folders, key=lambda x: len(_info(x).get("unreadable", ())))

    def _whole(self, folders: Iterable[Path]) -> Iterator[Manifest]:
        for folder in folders:
            problem = cache.verify(folder, CUTS) or commands.mend_outputs(folder)
            try:
                if not problem:
                    yield Manifest(folder)
            except DamagedSet as error:  # it is just being replaced
                problem = error.problem
            if problem and folder.exists():
                self._damaged[folder] = problem

    def _why(self) -> str:
        damage = (f"{path.name} is damaged: {problem}" for path, problem in self._damaged.items())
        return next(
            damage, f"the {self.name} set is not prepared for this audio and these settings"
        )

    def _find_current(self) -> Manifest | None:
        whole = self._whole(self._folders())
        return next((x for x in whole if not (self._turned_up(x.unreadable) or _change(x))), None)

    def _find_pinned(self, pin: DatasetRecord) -> Manifest | None:
        likely = (x for x in self._folders() if _may_have(x, pin.fingerprint))
        return next((x for x in self._whole(likely) if x.fingerprint == pin.fingerprint), None)

    def _turned_up(self, unreadable: Mapping[str, dict[str, Any]]) -> list[str]:
        return indexing.turned_up(unreadable, self.cut_maker()) if unreadable else []

    def _reported(self, prepared: Manifest) -> Manifest:
        if names := self._turned_up(prepared.unreadable):
            log.warning(
                f"{self.name}: the audio of {_some(names)} has turned up since this run began. The "
                "run keeps the set that it began with; "
                f"checkpoint.{self.flag}=true takes the new one."
            )
        return prepared

    def _make_current(self) -> Manifest:
        self._warn_of_damage()
        for passes_left in reversed(range(_MOST_PASSES)):
            with files.scratch_for(self._stem) as partial:
                maker = self.cut_maker()
                written = indexing.write_set(partial, self.name, self.utterances, self.keeps, maker)
                # Audio that was away for a moment would else be lost to the whole run.
                if not (passes_left and self._turned_up(written.unreadable)):
                    return self._publish(partial, written)
        raise AssertionError("the last pass is always published")

    def _make_pinned(self, pin: DatasetRecord, retry_seconds: float) -> Manifest | None:
        if not self._warn_of_damage():
            log.info(f"{self.name}: preparing the set that this run began with.")
        copied: dict[str, Cut] = {}
        for _ in range(_MOST_PASSES):
            with files.scratch_for(self._stem) as partial:
                maker = self.cut_maker(copied)
                written = indexing.write_set(
                    partial, self.name, self.utterances, self.keeps, maker, pin.unreadable
                )
                away = {k: v for k, v in written.unreadable.items() if _is_away(pin, k, v["cause"])}
                if written.fingerprint == pin.fingerprint:
                    if copied:
                        log.warning(f"{self.name}: the audio of {_some(list(copied))} has gone.")
                    return self._publish(partial, written)
                if written.listed != pin.listed or not away:
                    if written.kept and not copied and not away:
                        self._publish(partial, written)  # which `current` may well ask for next
                    return None
            # If most is away, the fault is rather in the paths, and those must not be stored.
            known = self._known_cuts(pin, away) if len(away) < written.kept else {}
            copied |= known
            if not self._wait_for({k: v for k, v in away.items() if k not in known}, retry_seconds):
                if not known:
                    break
                retry_seconds = 0
        raise AudioAway(self.name, away)

    def _known_cuts(self, pin: DatasetRecord, names: Iterable[str]) -> dict[str, Cut]:
        """What any copy of the set, even a damaged one, knows of audio that cannot be read now."""
        found, wanted = {}, set(names)
        for folder in _all_folders(self.root, self.name):
            if _may_have(folder, pin.fingerprint):
                with suppress(OSError), (folder / CUTS).open("rb") as lines:
                    for line in lines:
                        with suppress(ValueError, LookupError, TypeError):
                            cut = json.loads(line)
                            if cut["id"] in wanted and cut.keys() >= _FIELDS_OF_AUDIO:
                                found[cut["id"]] = cut
        return found

    def _wait_for(self, away: Mapping[str, dict[str, Any]], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        if away and seconds:
            log.warning(f"{self.name}: waiting for the audio of {_some(list(away))}.")
        while len(self._turned_up(away)) < len(away):
            if (left := deadline - time.monotonic()) <= 0:
                return False
            time.sleep(min(left, 0.5))
        return True

    def _warn_of_damage(self) -> bool:
        for folder, problem in self._damaged.items():
            cache.warn_of_damage(folder, problem)
        return bool(self._damaged)

    def _publish(self, partial: Path, written: indexing.Written) -> Manifest:
        if not written.kept:
            why = f"all its utterances are left out, such as {written.example}"
            raise Refused(
                f"The {self.name} set is empty: {why if written.example else 'it lists none'}. "
                "Check data.train, data.dev and data.test."
            )
        folder = self.root / f"{self._stem.name}.{written.fingerprint[:12]}"
        cache.write_checksums(partial)
        files.publish(partial, folder)
        self._damaged.clear()
        return Manifest(folder)


class AudioAway(Refused):
    def __init__(self, name: str, away: Mapping[str, dict[str, Any]]) -> None:
        self.cause = (
            f"The {name} set that this run began with must be prepared again, but the audio of "
            f"{_some(list(away))} cannot be read ({next(iter(away.values()))['reason']})."
        )
        super().__init__(
            f"{self.cause} Put it back or correct data.corpus_dir, and the same command goes on. "
            "Or set checkpoint.reset_dataloader=true to go on without it."
        )


def find_training_set(prepared_dir: Path, fingerprint: str) -> Manifest | None:
    """Return the training set of a checkpoint's plan, if it is still there. Nothing is prepared."""
    for folder in sorted(_all_folders(prepared_dir, "train"), key=_time_made, reverse=True):
        if _info(folder).get("fingerprint") == fingerprint:
            with suppress(DamagedSet):
                return Manifest(folder)
    return None


def record_by_fingerprint(root: Path, fingerprint: str) -> DatasetRecord | None:
    """For a run that has only its checkpoint to say which training set it has begun with."""
    for folder in sorted(_all_folders(root, "train"), key=_time_made):
        if _info(folder).get("fingerprint") != fingerprint:
            continue
        if (folder / TOO_LONG).exists():  # made from another, whose name it extends
            folder = folder.with_name(folder.name.rpartition("-")[0])
        with suppress(OSError, LookupError, TypeError, AttributeError):
            return _pin(manifest.count_rows(folder), _info(folder))
    return None


def record_of(prepared: Manifest) -> DatasetRecord:
    return _pin(len(prepared), prepared.info)


def _pin(rows: int, info: dict[str, Any]) -> DatasetRecord:
    unreadable = {name: each["reason"] for name, each in info["unreadable"].items()}
    return DatasetRecord(info["fingerprint"], rows + info["filtered"] + len(unreadable), unreadable)


def _is_away(pin: DatasetRecord, name: str, cause: str) -> bool:
    """Whether an utterance that cannot be read now could be when the set was first made."""
    if name in pin.unreadable or cause == OUTSIDE:
        return False
    return pin.is_decoded or cause in NOT_OPENED


def _change(prepared: Manifest) -> recordings.Change | None:
    if commands.has_new_inputs(prepared.folder):
        return "replaced"
    return recordings.find_change(prepared.folder)


def _all_folders(root: Path, name: str) -> list[Path]:
    """Under any key, and with what a kill has left between the two renames of a replacement."""
    label = glob.escape(_label(name))
    return [*sorted(root.glob(f"{label}-*")), *sorted(root.glob(f".{label}-*.replaced"))]


def _may_have(folder: Path, fingerprint: str) -> bool:
    if f".{fingerprint[:12]}" in folder.name:
        return True
    return bool(_info(folder).get("fingerprint", fingerprint) == fingerprint)


def _info(folder: Path) -> dict[str, Any]:
    """Unchecked, and empty if it is plainly damaged."""
    info = files.read_json_or(folder / INFO, None)
    return info if isinstance(info, dict) and isinstance(info.get("unreadable"), dict) else {}


def _time_made(folder: Path) -> float:
    with suppress(OSError):
        return (folder / INFO).stat().st_mtime
    return 0


def _label(name: str) -> str:
    """Return the start of the names of a set's folders. It leaves room for their keys."""
    label = re.sub(r"[^\w.-]", "_", name)
    return label.encode()[:_LABEL_BYTES].decode(errors="ignore")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
