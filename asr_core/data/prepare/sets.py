"""The sets in `prepared_dir`: finding the right one, or making it.

The same inputs give another set once audio has gone or turned up. So a folder is named
`<label>-<key of the inputs>.<fingerprint>`, and is only ever replaced by the same utterances.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asr_core.corpora.unknown import find_archive_near
from asr_core.corpora.utterance import LeftOut, Utterance
from asr_core.data.manifest import CUTS, INFO, DamagedSet, Manifest, count_rows
from asr_core.data.prepare import commands, length_filter, recordings, unpacking, writing
from asr_core.data.prepare.cut_maker import NOT_OPENED, OUTSIDE, CutMaker, Fallback
from asr_core.data.prepare.dataset_records import DatasetRecord, InitialDatasets
from asr_core.data.prepare.writing import UnreadableDetails, WriteResult
from asr_core.errors import Refused
from asr_core.storage import cache, files

log = logging.getLogger(__name__)
_MAX_PASSES = 3
_MAX_LABEL_BYTES = 190
_MAX_NAMED = 5


class AudioUnavailable(Refused):
    """A run's set `name` has to be prepared again, and its `missing` audio cannot be read."""

    def __init__(self, name: str, missing: UnreadableDetails) -> None:
        reason = next(iter(missing.values()))["reason"]
        self.cause = (
            f"The {name} set that this run began with must be prepared again, but the audio of "
            f"{_format_ids(list(missing))} cannot be read ({reason})."
        )
        super().__init__(
            f"{self.cause} Put it back or correct data.corpus_dir, and the same command goes on. "
            "Or set checkpoint.reset_dataloader=true to go on without it."
        )


@dataclass
class SetCache:
    """The sets that have been, or can be, prepared from one list of utterances.

    Args:
        root: The folder `data.prepared_dir`.
        name: The set's name, such as "train".
        key: A digest of the utterances and the filters.
        utterances: The rows, which are read only if a set has to be made.
        accepts: Tells whether a duration in seconds passes the filters.
        stores_parts: Store each utterance's `part`, for `data.weights`.
    """

    root: Path
    name: str
    key: str
    utterances: Iterable[Utterance | LeftOut]
    accepts: Callable[[float], bool]
    stores_parts: bool = False
    _damaged: dict[Path, str] = field(default_factory=dict)  # the problem, by folder

    def get_for_training(self, initial: InitialDatasets | None, retry_seconds: float) -> Manifest:
        """Return a run's `initial` training set if today's manifests give it, or else today's.

        Raises:
            AudioUnavailable: If that set must be made again, and some of its audio cannot be read
                within `retry_seconds`.
        """
        if initial and initial.keeps_train:
            record = initial.records.get("train")
            record = record or find_record_by_fingerprint(self.root, initial.fingerprint)
            recorded = self._get_recorded(initial, record, retry_seconds) if record else None
            if recorded:
                return recorded
        return self.get_current()

    def get_for_validation(
        self, initial: InitialDatasets | None, retry_seconds: float
    ) -> tuple[Manifest, DatasetRecord]:
        """Return the set to validate on now, and the record that the run is to store.

        They differ only while the `initial` set cannot be made again, because some of its audio
        cannot be read within `retry_seconds`.
        """
        prepared = None
        if initial and initial.keeps_dev:
            record = initial.records.get("dev")
            if record is None:  # The oldest set is the best guess.
                prepared = next(self._open_intact(sorted(self._list_folders(), key=_mtime)), None)
            else:
                try:
                    prepared = self._get_recorded(initial, record, retry_seconds)
                except AudioUnavailable as error:
                    log.warning(f"{error.cause} It is done without, until a start finds it back.")
                    return self.get_current(), record
        prepared = prepared or self.get_current()
        return prepared, make_record(prepared)

    def get_current(self) -> Manifest:
        """Return the set that has all the audio which can be read now, as it is now."""
        prepared = self._find_current()
        if prepared:
            return prepared
        try:
            with cache.write_lock(self._stem, self._explain_miss()):
                return self._find_current() or self._make_current()
        except cache.Unwritable as refusal:
            for prepared in self._open_intact(self._list_folders()):
                if _find_change(prepared) != "replaced":
                    log.warning(
                        f"{self.name}: audio that has turned up stays left out, and audio that has "
                        f"gone stays listed. {refusal}"
                    )
                    return prepared
            raise

    def _get_recorded(
        self, initial: InitialDatasets, record: DatasetRecord, retry_seconds: float
    ) -> Manifest | None:
        """Return that very set with today's paths, or None if today's manifests give another."""
        prepared = self._find_recorded(record)
        if not prepared:
            other = next(self._open_intact(self._list_folders()), None)
            if other and make_record(other).listed != record.listed:
                return None
            if other and not os.access(self.root, os.W_OK):
                return None
            with cache.write_lock(self._stem, self._explain_miss()):
                prepared = self._find_recorded(record)
                prepared = prepared or self._make_recorded(initial, record, retry_seconds)
        if prepared:
            self._warn_of_new_audio(prepared)
        return prepared

    @property
    def _stem(self) -> Path:
        return self.root / f"{_make_label(self.name)}-{self.key}"

    def _list_folders(self) -> list[Path]:
        """Return the folders under this key, beginning with those that lack the least audio."""
        pattern = re.compile(rf"{re.escape(self._stem.name)}\.[0-9a-f]+")
        names = sorted(filter(pattern.fullmatch, os.listdir(self.root)))
        folders = [self.root / name for name in names]
        return sorted(folders, key=lambda folder: len(_read_info(folder).get("unreadable", ())))

    def _open_intact(self, folders: Iterable[Path]) -> Iterator[Manifest]:
        """Yield the sets that pass their checksums, and remember the others as damaged."""
        for folder in folders:
            problem = cache.verify(folder, CUTS) or commands.repair_outputs(folder)
            problem = problem or unpacking.find_damage(folder)
            try:
                if not problem:
                    yield Manifest(folder)
            except DamagedSet as error:  # Another job is just replacing it.
                problem = error.problem
            if problem and folder.exists():
                self._damaged[folder] = problem

    def _explain_miss(self) -> str:
        if not self._damaged:
            return f"the {self.name} set is not prepared for this audio and these settings"
        folder, problem = next(iter(self._damaged.items()))
        return f"{folder.name} is damaged: {problem}"

    def _find_current(self) -> Manifest | None:
        for prepared in self._open_intact(self._list_folders()):
            if not (self._find_readable(prepared.unreadable) or _find_change(prepared)):
                return prepared
        return None

    def _find_recorded(self, record: DatasetRecord) -> Manifest | None:
        likely = (path for path in self._list_folders() if _may_have(path, record.fingerprint))
        for prepared in self._open_intact(likely):
            if prepared.fingerprint == record.fingerprint:
                return prepared
        return None

    def _find_readable(self, unreadable: UnreadableDetails) -> list[str]:
        return writing.find_readable(unreadable, self._new_cut_maker()) if unreadable else []

    def _new_cut_maker(self, fallback: Fallback | None = None) -> CutMaker:
        """Return one that has surveyed nothing yet, and so sees the files as they are now."""
        return CutMaker(self.root, stores_parts=self.stores_parts, fallback=fallback)

    def _write(
        self,
        folder: Path,
        excluded: Mapping[str, str] | None = None,
        fallback: Fallback | None = None,
    ) -> WriteResult:
        maker = self._new_cut_maker(fallback)
        return writing.write_set(folder, self.name, self.utterances, self.accepts, maker, excluded)

    def _make_current(self) -> Manifest:
        self._warn_of_damage()
        for passes_left in reversed(range(_MAX_PASSES)):
            with files.scratch_folder(self._stem) as scratch:
                result = self._write(scratch)
                # Audio that was away for a moment would otherwise be lost to the whole run.
                if not (passes_left and self._find_readable(result.unreadable)):
                    return self._publish(scratch, result)
        raise AssertionError("the last pass is always published")

    def _make_recorded(
        self, initial: InitialDatasets, record: DatasetRecord, retry_seconds: float
    ) -> Manifest | None:
        self._warn_of_damage()
        if not self._damaged:
            log.info(f"{self.name}: preparing the set that this run began with.")
        fallback = None
        for _ in range(_MAX_PASSES):
            with files.scratch_folder(self._stem) as scratch:
                result = self._write(scratch, record.unreadable, fallback)
                if result.fingerprint == record.fingerprint:
                    return self._publish(scratch, result)
                missing = {
                    name: details
                    for name, details in result.unreadable.items()
                    if _was_readable(record, name, details["cause"])
                }
                if result.num_listed != record.listed or not missing:  # The manifests have changed.
                    if result.num_rows and not missing:
                        self._publish(scratch, result)  # `get_current` may well ask for it next.
                    return None
            # If most is missing, the fault is rather in the paths, and those must not be stored.
            if initial.find_fallback and not fallback and len(missing) < result.num_rows:
                fallback = initial.find_fallback(self.name, missing)
                if fallback:
                    log.warning(f"{self.name}: the audio of {_format_ids(list(missing))} has gone.")
                    continue
            if not self._wait_for(missing, retry_seconds):
                break
        raise AudioUnavailable(self.name, missing)

    def _wait_for(self, missing: UnreadableDetails, seconds: float) -> bool:
        """Return True once all that audio can be read, or False after so many seconds."""
        deadline = time.monotonic() + seconds
        if seconds:
            log.warning(f"{self.name}: waiting for the audio of {_format_ids(list(missing))}.")
        while len(self._find_readable(missing)) < len(missing):
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return False
            time.sleep(min(seconds_left, 0.5))
        return True

    def _warn_of_damage(self) -> None:
        for folder, problem in self._damaged.items():
            cache.warn_of_damage(folder, problem)

    def _warn_of_new_audio(self, prepared: Manifest) -> None:
        names = self._find_readable(prepared.unreadable)
        if names:
            flag = "reset_dataloader" if self.name == "train" else "reset_meters"
            log.warning(
                f"{self.name}: the audio of {_format_ids(names)} has turned up since this run "
                f"began. The run keeps the set that it began with; checkpoint.{flag}=true takes "
                "the new one."
            )

    def _publish(self, scratch: Path, result: WriteResult) -> Manifest:
        if not result.num_rows:
            reason = "it lists none"
            if result.first_left_out:
                reason = f"all its utterances are left out, such as {result.first_left_out}"
            raise Refused(f"The {self.name} set is empty: {reason}. {_advise(result.unreadable)}")
        folder = self.root / f"{self._stem.name}.{result.fingerprint[:12]}"
        cache.write_checksums(scratch)
        files.publish(scratch, folder)
        self._damaged.clear()
        return Manifest(folder)


def find_training_set(prepared_dir: Path, fingerprint: str) -> Manifest | None:
    """Return the newest training set of `fingerprint` in `prepared_dir`. Nothing is prepared."""
    for folder in sorted(_list_training_folders(prepared_dir), key=_mtime, reverse=True):
        if _read_info(folder).get("fingerprint") == fingerprint:
            with suppress(DamagedSet):
                return Manifest(folder)
    return None


def find_record_by_fingerprint(prepared_dir: Path, fingerprint: str) -> DatasetRecord | None:
    """Recover a run's lost record from a training set of its `fingerprint` in `prepared_dir`."""
    for folder in sorted(_list_training_folders(prepared_dir), key=_mtime):
        if _read_info(folder).get("fingerprint") != fingerprint:
            continue
        if (folder / length_filter.COUNT_FILE).exists():  # Its name extends that of its source.
            folder = folder.with_name(folder.name.rpartition("-")[0])
        with suppress(OSError, LookupError, TypeError, AttributeError):
            return _record_from_info(count_rows(folder), _read_info(folder))
    return None


def make_record(prepared: Manifest) -> DatasetRecord:
    """Return what a run needs to find `prepared`, or to make it again."""
    return _record_from_info(len(prepared), prepared.info)


def _record_from_info(num_rows: int, info: dict[str, Any]) -> DatasetRecord:
    unreadable = {name: details["reason"] for name, details in info["unreadable"].items()}
    num_listed = num_rows + info["filtered"] + len(unreadable)
    return DatasetRecord(info["fingerprint"], num_listed, unreadable)


def _advise(unreadable: UnreadableDetails) -> str:
    """Return the remedy for a set in which nothing can be read."""
    first = next(iter(unreadable.values()), {})
    is_missing = first.get("cause") == "missing audio" and "audio" in first
    archive = find_archive_near(Path(first["audio"])) if is_missing else None
    advice = "Check data.train, data.dev and data.test."
    return (
        f"{advice} If the audio is in archives such as {archive}, unpack them."
        if archive
        else advice
    )


def _was_readable(record: DatasetRecord, name: str, cause: str) -> bool:
    """Return True if an utterance that cannot be read now could be when the set was first made."""
    if name in record.unreadable or cause == OUTSIDE:
        return False
    return record.is_decoded or cause in NOT_OPENED


def _find_change(prepared: Manifest) -> recordings.Change | None:
    if commands.have_inputs_changed(prepared.folder):
        return "replaced"
    return recordings.find_change(prepared.folder)


def _list_training_folders(root: Path) -> list[Path]:
    """Return those under any key, and those that a kill has left in the middle of a replacement."""
    return [*sorted(root.glob("train-*")), *sorted(root.glob(".train-*.replaced"))]


def _may_have(folder: Path, fingerprint: str) -> bool:
    if f".{fingerprint[:12]}" in folder.name:
        return True
    return bool(_read_info(folder).get("fingerprint", fingerprint) == fingerprint)


def _read_info(folder: Path) -> dict[str, Any]:
    """Return a set's info without verifying it. It is empty if it is plainly damaged."""
    info = files.read_json_or(folder / INFO, None)
    return info if isinstance(info, dict) and isinstance(info.get("unreadable"), dict) else {}


def _mtime(folder: Path) -> float:
    with suppress(OSError):
        return (folder / INFO).stat().st_mtime
    return 0


def _make_label(name: str) -> str:
    """Return the start of the names of a set's folders. It is short enough to add their keys."""
    label = re.sub(r"[^\w.-]", "_", name)
    return label.encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")


def _format_ids(names: list[str]) -> str:
    named = ", ".join(names[:_MAX_NAMED])
    return f"{named} and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else named
