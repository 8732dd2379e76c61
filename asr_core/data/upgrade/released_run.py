"""A run that an earlier release has begun, and how its sets differ from today's."""

import errno
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import yaml

from asr_core.checkpoint.format import CONFIG, DESCRIPTION, Checkpoint
from asr_core.data.cuts import Cut, get_main_file, locate_in_file
from asr_core.data.manifest import CUTS, INFO, LEFT_OUT, Manifest, compute_fingerprint
from asr_core.data.prepare import dataset_records
from asr_core.data.prepare.cut_maker import Fallback
from asr_core.data.prepare.dataset_records import DatasetRecord
from asr_core.data.prepare.preparation import TrainingData
from asr_core.data.prepare.sets import find_record_by_fingerprint
from asr_core.data.upgrade import lost_audio, misreadings
from asr_core.features.noise import NoiseMixer
from asr_core.storage import files

# If a set differs and so does one of these settings, the user has asked for other data.
_DATA_SETTINGS = ("min_seconds", "max_seconds", "dev_fraction", "audio_column", "text_column")
_IO_ERRORS = (errno.ENOENT, errno.EACCES, errno.EIO, errno.ESTALE)
# The reasons for leaving a file out that were the file's fault, and not that of 0.1.0's reader.
_FILE_FAULTS = (*map(os.strerror, _IO_ERRORS), "cut short", "has failed with status")


@dataclass
class _ReleasedSet:
    """A prepared set of version 1 or 2."""

    folder: Path
    info: dict[str, Any]

    def cuts(self) -> Iterator[Cut]:
        with (self.folder / CUTS).open("rb") as lines:
            yield from map(json.loads, lines)

    def count_listed(self) -> int:
        """Count the rows of its manifests, of which each has become a cut or has been left out."""
        with (self.folder / CUTS).open("rb") as cuts, (self.folder / LEFT_OUT).open("rb") as notes:
            return sum(1 for _ in cuts) + sum(1 for _ in notes)

    def is_intact(self) -> bool:
        with suppress(OSError, ValueError, LookupError, TypeError):
            has_its_cuts = compute_fingerprint(self.cuts()) == self.info["fingerprint"]
            return has_its_cuts and (self.folder / LEFT_OUT).exists()
        return False


@dataclass
class ReleasedRun:
    """A run whose checkpoint has a plan of version 1 or 2.

    Args:
        checkpoint: That checkpoint.
        run_dirs: The folders in which the run's `sets.json` is looked for.
        prepared_dir: The folder in which its sets may still be.
    """

    checkpoint: Checkpoint
    run_dirs: list[Path]
    prepared_dir: Path

    @cached_property
    def began_with_first_release(self) -> bool:
        """True if 0.1.0 began the run. 0.9.0 then kept its text rules, and its ranking by WER."""
        stored = yaml.safe_load((self.checkpoint.folder / CONFIG).read_bytes())
        return bool(stored["data"].get("text_rules", 1) == 1)

    def read_records(self) -> dict[str, DatasetRecord]:
        """Return the records of the run's "train" and "dev" sets, as far as they are known."""
        records = {
            name: DatasetRecord(stored["fingerprint"], stored["listed"], stored["unreadable"])
            for name, stored in self._stored_records.items()
        }
        if not records:
            train = find_record_by_fingerprint(self.prepared_dir, self._fingerprint)
            if train:
                records["train"] = train
        return {
            name: _upgrade_version_1(record) if self._get_version(name) == 1 else record
            for name, record in records.items()
        }

    def find_fallback(self, name: str, ids: Collection[str]) -> Fallback | None:
        """Return a source of cuts for the `ids`, if the run's set `name` is intact and has any."""
        record = self.read_records().get(name)
        old = self._find_set(name, record.fingerprint) if record else None
        if old is None:
            return None
        cuts = {cut["id"]: cut for cut in old.cuts() if cut["id"] in ids and "recording" in cut}
        return partial(lost_audio.reuse_audio, cuts) if cuts else None

    def find_train_correction(self, settings: Mapping[str, Any], data: TrainingData) -> str | None:
        """Return an example of how the training set of `data` corrects the run's.

        The result is None if they are the same, or if the user's edits or `settings` have made
        the difference.
        """
        old = self._find_set("train", self._fingerprint)
        if data.train.fingerprint == self._fingerprint:
            return self._compare_audio("train", old, data.train) or self._compare_noise(data)
        if self._have_settings_changed(settings):
            return None
        if old:
            return self._compare_rows(old, data, settings["text"]["remove"])
        version = self._get_version("train")
        if any(misreadings.may_be_affected(split, version) for split in _list_splits(data)):
            return "its ids, lengths or texts differ, and the former set is not there to compare"
        return None

    def find_dev_correction(self, dev: Manifest, *, is_likely: bool) -> str | None:
        """Return how `dev` differs from the run's dev set, or None if it does not.

        If no trace of that set is left, `is_likely` decides.
        """
        record = self._stored_records.get("dev")
        old = self._find_set("dev", dev.fingerprint)
        if record:
            differs = record["fingerprint"] != dev.fingerprint
            unreadable = record["unreadable"]
        else:  # Any set of that version may be the run's.
            differs = old is None and (is_likely or any(self._list_sets("dev")))
            unreadable = old.info["unreadable"] if old else None
        if differs:
            count = self._count_trained_on(dev)
            leak = f", and the run has been trained on {count} of its {len(dev)} utterances"
            return "its ids, lengths or texts differ" + (leak if count else "")
        if unreadable and dev.is_drawn:
            return f"{next(iter(unreadable))} has no audio, and no longer counts as errors"
        return self._compare_audio("dev", old, dev)

    @property
    def _fingerprint(self) -> str:
        return str(self.checkpoint.state["plan"]["fingerprint"])

    @cached_property
    def _stored_records(self) -> dict[str, dict[str, Any]]:
        """The records that 0.9.0 stored under the bare fingerprint. Today's go beside them."""
        for run_dir in self.run_dirs:
            contents: dict[str, dict[str, Any]] = dataset_records.read_file(run_dir) or {}
            if contents.get(self._fingerprint):
                return contents[self._fingerprint]
        return {}

    def _get_version(self, name: str) -> int:
        if name in self._stored_records:
            return int(self._stored_records[name].get("version", 1))
        return 1 if self.began_with_first_release else 2

    def _list_sets(self, name: str) -> Iterator[_ReleasedSet]:
        """Yield the sets of the run's version, beginning with the one that it has recorded."""
        recorded = self._stored_records.get(name, {}).get("folder", "")
        folders = sorted(self.prepared_dir.glob(f"{name}-*"))
        for folder in sorted(folders, key=lambda folder: not folder.name.startswith(recorded)):
            info = files.read_json_or(folder / INFO, None)
            if isinstance(info, dict) and info.get("version") == self._get_version(name):
                yield _ReleasedSet(folder, info)

    def _find_set(self, name: str, fingerprint: str) -> _ReleasedSet | None:
        for candidate in self._list_sets(name):
            if candidate.info.get("fingerprint") == fingerprint and candidate.is_intact():
                return candidate
        return None

    def _count_trained_on(self, dev: Manifest) -> int:
        """Count the utterances that a split of the corrected rows has newly held out."""
        old = self._find_set("train", self._fingerprint) if dev.is_drawn else None
        if old is None:
            return 0
        dev_ids = {cut["id"] for cut in dev.entries()}
        return sum(1 for cut in old.cuts() if cut["id"] in dev_ids)

    def _have_settings_changed(self, settings: Mapping[str, Any]) -> bool:
        old_data = self.checkpoint.config["data"]
        new_data = settings["data"]
        if any(old_data.get(key) != new_data.get(key) for key in _DATA_SETTINGS):
            return True
        new_text = dict(settings["text"])
        if self.checkpoint.has(DESCRIPTION):  # Today the case follows a pretrained vocabulary.
            del new_text["case"]
        old_text = self.checkpoint.config["text"]
        if any(old_text.get(key, value) != value for key, value in new_text.items()):
            return True
        old_names = [Path(part).name for part in old_data["train"]]
        new_names = [Path(part).name for part in new_data["train"]]
        return old_names != new_names or bool(old_data["dev"]) != bool(new_data["dev"])

    def _compare_audio(self, name: str, old: _ReleasedSet | None, new: Manifest) -> str | None:
        """Find a difference that a fingerprint does not cover: which samples a set gives."""
        for cut in new.entries():
            difference = misreadings.describe_sample_change(cut)
            if difference:
                return difference
        for row, old_cut in enumerate(old.cuts() if old else ()):
            if locate_in_file(old_cut) != locate_in_file(new.entry(row)):
                return f"{old_cut['id']} is read from another offset or channel"
        if self._get_version(name) == 1:
            for cut in new.entries():
                if misreadings.has_opposed_channels(cut):
                    return f"the opposed channels of {cut['id']} no longer cancel"
        return None

    def _compare_noise(self, data: TrainingData) -> str | None:
        mixer = data.augmentation.waveform
        if not isinstance(mixer, NoiseMixer):
            return None
        if mixer.paths_with_gaps:
            return f"the noise {mixer.paths_with_gaps[0].name} is read on the player's clock"
        if self._get_version("train") == 1:
            for path in mixer.paths:
                if path.suffix not in (".wav", ".flac"):
                    return f"{path.name} is now among the noise"
        return None

    def _compare_rows(
        self, old: _ReleasedSet, data: TrainingData, remove: str | None
    ) -> str | None:
        """Return an example of a correction, or None if any difference is of the user's making."""
        if not self._lists_as_many(old, data):
            return None
        splits = _list_splits(data)
        transcripts = misreadings.TranscriptComparer(splits, remove)
        unmatched = {split.id(row): (split, row) for split in splits for row in range(len(split))}
        file_names = {split.audio_path(row).name for split, row in unmatched.values()}
        left_out = {name for split in splits for name, _ in split.left_out()}
        example = None
        for old_cut in old.cuts():
            name = old_cut["id"]
            if name not in unmatched:
                if name not in left_out and get_main_file(old_cut).name not in file_names:
                    return None
                continue
            split, row = unmatched.pop(name)
            new_cut = split.entry(row)
            if not misreadings.is_same_audio(old_cut, new_cut, self._get_version("train")):
                return None
            # Where times have come to be read, an id made from them may pass to another row.
            has_new_times = misreadings.is_full_length(old_cut) and not (
                misreadings.is_full_length(new_cut)
            )
            if not (has_new_times or transcripts.is_unedited(old_cut, new_cut)):
                return None
            example = example or misreadings.describe_change(old_cut, new_cut)
        if example:
            return example
        for name, (split, _) in unmatched.items():
            if split is data.train:
                return f"{name} is now among them"
        return "some are now left out, or held out for the dev set"

    def _lists_as_many(self, old: _ReleasedSet, data: TrainingData) -> bool:
        gained = _count_listed(data.train) - old.count_listed()
        if not gained or not data.dev.is_drawn:
            return not gained
        # A split is drawn by ids and speakers, so a correction can move rows across it.
        old_sizes = [dev.count_listed() for dev in self._list_sets("dev") if dev.is_intact()]
        return not old_sizes or _count_listed(data.dev) + gained in old_sizes


def _upgrade_version_1(record: DatasetRecord) -> DatasetRecord:
    unreadable = {
        name: reason
        for name, reason in record.unreadable.items()
        if any(fault in reason for fault in _FILE_FAULTS)
    }
    return DatasetRecord(record.fingerprint, record.listed, unreadable, is_decoded=False)


def _list_splits(data: TrainingData) -> list[Manifest]:
    """Return the sets among which the rows of the training manifests have been divided."""
    return [data.train, data.dev] if data.dev.is_drawn else [data.train]


def _count_listed(prepared: Manifest) -> int:
    return len(prepared) + sum(1 for _ in prepared.left_out())
