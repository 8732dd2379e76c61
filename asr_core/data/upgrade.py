"""The versions of plans, of prepared sets and of `sets.json`. No other module knows of them.

    release  plan      prepared set
    0.1.0    1         1: lengths from headers, libsndfile alone, channels averaged blindly
    0.9.0    1 and 2   2: markers as words, no spoken signs, no repeated ids, fewer columns;
                          times that count decoded samples, surround sound averaged
    today    3         3

An earlier release's sets are never trained on. They are made again by today's readers, and serve
only to tell whether that has given the same data. If not, a run goes on with the corrected data,
unless it is the user who has changed them.
"""

import csv
import errno
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import yaml

from asr_core import audio
from asr_core.audio import Header, Source, Unreadable, mpegts
from asr_core.audio.source import joined_parts
from asr_core.checkpoint.format import CONFIG, DESCRIPTION, Checkpoint
from asr_core.data import manifest
from asr_core.data.cuts import DOWNMIX, Cut, file_of, needs_ffmpeg, place_of, routes_of
from asr_core.data.load import plan
from asr_core.data.load.noise import NoiseMixer
from asr_core.data.manifest import CUTS, INFO, LEFT_OUT, Manifest, about
from asr_core.data.prepare import dataset_records, review
from asr_core.data.prepare.dataset_records import DatasetRecord, InitialDatasets
from asr_core.data.prepare.preparation import TrainingData
from asr_core.data.prepare.sets import record_by_fingerprint
from asr_core.data.sources import decoded, to_lhotse
from asr_core.scoring.rates import WER, rate_for
from asr_core.storage import files

# If a set differs and so does one of these settings, the user has asked for other data.
_CHOICES = ("min_seconds", "max_seconds", "dev_fraction", "audio_column", "text_column")
_IO_ERRORS = (errno.ENOENT, errno.EACCES, errno.EIO, errno.ESTALE)
# The reasons for leaving a file out that were the file's fault, and not that of 0.1.0's reader.
_FAULTS_OF_THE_FILE = (*map(os.strerror, _IO_ERRORS), "cut short", "has failed with status")


@dataclass(frozen=True)
class Corrections:
    """How today's reading of a run's unchanged files differs from the one that it began with."""

    train: str | None = None  # an example
    dev: str | None = None
    rate: str | None = None  # the error rate that takes the place of WER


def read_plan(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the plan's state in today's form. Versions 1 and 2 lack the keys that are not set."""
    unset = {"shares": None, "parts": None, "crop_seconds": None}
    return unset | dict(checkpoint.state["plan"]) | {"version": plan.VERSION}


def read_initial_datasets(
    checkpoint: Checkpoint, exp_dir: Path, prepared_dir: Path, resets: Collection[str]
) -> InitialDatasets:
    """Return what is known of the sets that the checkpoint's run began with."""
    fingerprint = checkpoint.state["plan"]["fingerprint"]
    if _is_current(checkpoint):
        found = (
            dataset_records.read_records(home, fingerprint) for home in _homes(checkpoint, exp_dir)
        )
        known = next(filter(None, found), {})
    else:
        known = _ReleasedRun(checkpoint, exp_dir, prepared_dir).pins
    keeps_train = "reset_dataloader" not in resets
    return InitialDatasets(fingerprint, known, keeps_train, keeps_dev="reset_meters" not in resets)


def find_corrections(
    checkpoint: Checkpoint, exp_dir: Path, settings: Mapping[str, Any], data: TrainingData
) -> Corrections:
    """Compare `data`, which were prepared under `settings`, with those of an earlier release."""
    if _is_current(checkpoint):
        return Corrections()
    run = _ReleasedRun(checkpoint, exp_dir, Path(settings["data"]["prepared_dir"]))
    train = run.train_correction(settings, data)
    rate = rate_for(data.dev.some_texts())
    is_misranked = run.had_first_rules and checkpoint.state["best_by"] == WER.name != rate.name
    wants_rate = is_misranked and data.tokenizer and settings["train"]["best_by"] == "auto"
    dev = run.dev_correction(data.dev, is_likely=train is not None)
    return Corrections(train, dev, rate.label if wants_rate else None)


def _is_current(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.state["plan"]["version"] == plan.VERSION)


def _homes(checkpoint: Checkpoint, exp_dir: Path) -> list[Path]:
    """A checkpoint that is restored from another run has its record there."""
    return list(dict.fromkeys(x.resolve() for x in (exp_dir, checkpoint.folder.parent.parent)))


@dataclass
class _ReleasedSet:
    """A prepared set of version 1 or 2."""

    folder: Path
    info: dict[str, Any]

    def cuts(self) -> Iterator[Cut]:
        with (self.folder / CUTS).open("rb") as lines:
            yield from map(json.loads, lines)

    def count_entries(self) -> int:
        """Count the rows of its manifests, of which each has become a cut or has been left out."""
        with (self.folder / CUTS).open("rb") as cuts, (self.folder / LEFT_OUT).open("rb") as notes:
            return sum(1 for _ in cuts) + sum(1 for _ in notes)

    def is_whole(self) -> bool:
        with suppress(OSError, ValueError, LookupError, TypeError):
            is_intact = manifest.fingerprint_of(self.cuts()) == self.info["fingerprint"]
            return is_intact and (self.folder / LEFT_OUT).exists()
        return False


@dataclass
class _ReleasedRun:
    checkpoint: Checkpoint
    exp_dir: Path
    prepared_dir: Path

    @cached_property
    def had_first_rules(self) -> bool:
        """Whether 0.1.0 began it. 0.9.0 then kept its text rules, and its ranking by WER."""
        stored = yaml.safe_load((self.checkpoint.folder / CONFIG).read_bytes())
        return bool(stored["data"].get("text_rules", 1) == 1)

    @property
    def pins(self) -> dict[str, DatasetRecord]:
        found = {
            name: DatasetRecord(each["fingerprint"], each["listed"], each["unreadable"])
            for name, each in self._record.items()
        }
        if not found and (pin := record_by_fingerprint(self.prepared_dir, self._fingerprint)):
            found["train"] = pin
        return {
            name: _of_version_1(pin) if self._version(name) == 1 else pin
            for name, pin in found.items()
        }

    def train_correction(self, settings: Mapping[str, Any], data: TrainingData) -> str | None:
        then = self._find("train", self._fingerprint)
        if data.train.fingerprint == self._fingerprint:
            return self._other_audio("train", then, data.train) or self._other_noise(data)
        if self._has_other_choices(settings):
            return None
        if then:
            return self._other_rows(then, data, settings["text"]["remove"])
        if any(_may_be_misread(each, self._version("train")) for each in _sets_of_the_list(data)):
            return "its ids, lengths or texts differ, and the former set is not there to compare"
        return None

    def dev_correction(self, dev: Manifest, *, is_likely: bool) -> str | None:
        pin = self._record.get("dev")
        then = self._find("dev", dev.fingerprint)
        if pin:
            is_other = pin["fingerprint"] != dev.fingerprint
        else:  # any set of that time may be the run's
            is_other = then is None and (is_likely or any(self._sets("dev")))
        if is_other:
            count = self._count_trained_on(dev)
            leak = f", and the run has been trained on {count} of its {len(dev)} utterances"
            return "its ids, lengths or texts differ" + (leak if count else "")
        lacked = pin["unreadable"] if pin else then and then.info["unreadable"]
        if lacked and dev.is_drawn:
            return f"{next(iter(lacked))} has no audio, and no longer counts as errors"
        return self._other_audio("dev", then, dev)

    @property
    def _fingerprint(self) -> str:
        return str(self.checkpoint.state["plan"]["fingerprint"])

    @cached_property
    def _record(self) -> dict[str, dict[str, Any]]:
        """0.9.0 kept a run's pins under the bare fingerprint. Today's entries go beside them."""
        records = (
            dataset_records.read_record(home) or {}
            for home in _homes(self.checkpoint, self.exp_dir)
        )
        return next(filter(None, (each.get(self._fingerprint) for each in records)), {})

    def _version(self, name: str) -> int:
        if name in self._record:
            return int(self._record[name].get("version", 1))
        return 1 if self.had_first_rules else 2

    def _sets(self, name: str) -> Iterator[_ReleasedSet]:
        """The one that the run has recorded comes first."""
        recorded = self._record.get(name, {}).get("folder", "")
        folders = sorted(self.prepared_dir.glob(f"{name}-*"))
        for folder in sorted(folders, key=lambda each: not each.name.startswith(recorded)):
            info = files.read_json_or(folder / INFO, None)
            if isinstance(info, dict) and info.get("version") == self._version(name):
                yield _ReleasedSet(folder, info)

    def _find(self, name: str, fingerprint: str) -> _ReleasedSet | None:
        alike = (each for each in self._sets(name) if each.info.get("fingerprint") == fingerprint)
        return next((each for each in alike if each.is_whole()), None)

    def _count_trained_on(self, dev: Manifest) -> int:
        """A split that is drawn from corrected rows can hold out what was not held out before."""
        then = self._find("train", self._fingerprint) if dev.is_drawn else None
        ids = set(map(dev.id, range(len(dev))))
        return sum(cut["id"] in ids for cut in then.cuts()) if then else 0

    def _has_other_choices(self, settings: Mapping[str, Any]) -> bool:
        then = self.checkpoint.config
        pairs = [(then["data"].get(key), settings["data"].get(key)) for key in _CHOICES]
        text = dict(settings["text"])
        if self.checkpoint.has(DESCRIPTION):  # today the case follows a pretrained vocabulary
            del text["case"]
        pairs += [(then["text"].get(key, value), value) for key, value in text.items()]
        names = [[Path(part).name for part in x["data"]["train"]] for x in (then, settings)]
        has_dev = [bool(each["data"]["dev"]) for each in (then, settings)]
        return any(before != now for before, now in (*pairs, names, has_dev))

    def _other_audio(self, name: str, then: _ReleasedSet | None, now: Manifest) -> str | None:
        """Find what a fingerprint does not cover: which samples of its files a set gives."""
        for cut in map(now.entry, range(len(now))):
            if difference := _other_samples(cut):
                return difference
        for row, before in enumerate(then.cuts() if then else ()):
            if place_of(before) != place_of(now.entry(row)):
                return f"{before['id']} is read from another offset or channel"
        if self._version(name) == 1:
            for cut in map(now.entry, range(len(now))):
                if isinstance(cut["channel"], list) and _has_opposed_channels(cut):
                    return f"the opposed channels of {cut['id']} no longer cancel"
        return None

    def _other_noise(self, data: TrainingData) -> str | None:
        mixer = data.augmentation.waveform
        if not isinstance(mixer, NoiseMixer):
            return None
        if mixer.paths_with_gaps:
            return f"the noise {mixer.paths_with_gaps[0].name} is read on the player's clock"
        if self._version("train") == 1:
            for path in mixer.paths:
                if path.suffix not in (".wav", ".flac"):
                    return f"{path.name} is now among the noise"
        return None

    def _other_rows(self, then: _ReleasedSet, data: TrainingData, remove: str | None) -> str | None:
        """Return an example of a correction; None if any difference is of the user's making."""
        if not self._has_as_many_entries(then, data):
            return None
        sets = _sets_of_the_list(data)
        transcripts = _Transcripts(sets, remove)
        rows = {each.id(row): (each, row) for each in sets for row in range(len(each))}
        names = {each.audio_path(row).name for each, row in rows.values()}
        left_out = {name for each in sets for name, _ in each.left_out()}
        example = None
        for before in then.cuts():
            name = before["id"]
            if name not in rows:
                if name not in left_out and file_of(before).name not in names:
                    return None
                continue
            prepared, row = rows.pop(name)
            now = prepared.entry(row)
            is_same_audio = _is_same_audio(before, now, self._version("train"))
            # Where times have come to be read, an id made from them may pass to another row.
            has_new_times = _is_whole(before) and not _is_whole(now)
            if not (is_same_audio and (has_new_times or transcripts.is_unedited(before, now))):
                return None
            example = example or _describe(before, now)
        added = (name for name, (prepared, _) in rows.items() if prepared is data.train)
        if name := next(added, None):
            return example or f"{name} is now among them"
        return example or "some are now left out, or held out for the dev set"

    def _has_as_many_entries(self, then: _ReleasedSet, data: TrainingData) -> bool:
        gained = _count_entries(data.train) - then.count_entries()
        if not gained or not data.dev.is_drawn:
            return not gained
        # A split is drawn by ids and speakers, so a correction can move rows across it.
        before = [each.count_entries() for each in self._sets("dev") if each.is_whole()]
        return not before or _count_entries(data.dev) + gained in before


def _of_version_1(pin: DatasetRecord) -> DatasetRecord:
    unreadable = {
        name: reason
        for name, reason in pin.unreadable.items()
        if any(fault in reason for fault in _FAULTS_OF_THE_FILE)
    }
    return DatasetRecord(pin.fingerprint, pin.listed, unreadable, is_decoded=False)


def _sets_of_the_list(data: TrainingData) -> list[Manifest]:
    """Return the sets among which the rows of `data.train` have been divided."""
    return [data.train, data.dev] if data.dev.is_drawn else [data.train]


def _count_entries(prepared: Manifest) -> int:
    return len(prepared) + sum(1 for _ in prepared.left_out())


def _has_opposed_channels(cut: Cut) -> bool:
    samples = decoded(to_lhotse(dict(cut)).load_audio)
    return not isinstance(samples, Unreadable) and audio.polarities(samples).min() < 0


def _other_samples(cut: Cut) -> str | None:
    """Say why every earlier release has given other samples for the cut's times, if it has."""
    if DOWNMIX in cut.get("custom", {}):
        return f"the channels of {cut['id']} are mixed by their layout, and no longer averaged"
    if any(route["edits"] for route in routes_of(cut)):
        return f"{cut['id']} is read on the player's clock"
    return None


@lru_cache(64)
def _has_changes_of_track(path: Path) -> bool:
    """Whether this is a transport stream of which earlier releases have read only some parts."""
    with suppress(OSError), Source(path).open() as window:
        start = window.at(0, mpegts.SIGNATURE_BYTES)
        return mpegts.is_transport_stream(start) and len(joined_parts(window)) > 1
    return False


@lru_cache(64)
def _decoded_frames(path: Path) -> int | None:
    """Return the length that 0.9.0 gave a recording, which was blind to its timestamps."""
    header = audio.survey(Source(path))
    return header.decoded_frames if isinstance(header, Header) else None


def _may_be_misread(prepared: Manifest, version: int) -> bool:
    """Whether a set has anything that an earlier release may have read otherwise."""
    summary = files.read_json(prepared.folder / review.SUMMARY)
    if not summary["rules"] or summary["tallies"].keys() - {"text.case", "empty"}:
        return True
    if any(count for cause, count in prepared.info["causes"].items() if cause != "missing audio"):
        return True
    for cut in map(prepared.entry, range(len(prepared))):
        said = about(cut)
        is_plain = _is_whole(cut) and cut["channel"] == 0
        was_repeated = cut["id"].endswith(f"-{file_of(cut).stem}")
        if not is_plain or was_repeated or said.language or (said.speaker and prepared.is_drawn):
            return True
        if _other_samples(cut) or (needs_ffmpeg(cut) and _has_changes_of_track(file_of(cut))):
            return True
        if version == 1 and (needs_ffmpeg(cut) or not said.text.isascii()):
            return True
    return False


class _Transcripts:
    """Tells an edited transcript from one that the rules treat otherwise.

    The former rules left all letters and digits as they were written, but for `text.remove`.
    """

    def __init__(self, sets: Sequence[Manifest], remove: str | None) -> None:
        self._remove = remove
        self._written: dict[str, str] = {}  # of those from which today's rules may take letters
        self._is_known = True
        for prepared in sets:
            self._is_known &= bool(files.read_json(prepared.folder / review.SUMMARY)["rules"])
            with (prepared.folder / review.LIST).open(encoding="utf-8-sig", newline="") as file:
                rows = csv.DictReader(file, dialect="excel-tab")
                self._written |= {row["id"]: row["written"] for row in rows}

    def is_unedited(self, before: Cut, now: Cut) -> bool:
        former = _letters(about(before).text)
        present = _letters(about(now).text)
        if not self._is_known:  # the recipe has changed the texts after the rules
            remaining = iter(former)
            return all(letter in remaining for letter in present)
        written = self._written.get(review.as_cell(now["id"]), about(now).text)
        if self._remove:
            written = re.sub(self._remove, " ", written)
        return former in (present, _letters(written))


def _is_same_audio(before: Cut, now: Cut, version: int) -> bool:
    """Whether one unchanged row and its file can have given both cuts."""
    if "recording" not in before or "recording" not in now:
        return True
    length = before["recording"]["num_samples"]
    if length != now["recording"]["num_samples"]:
        path = file_of(now)
        if version == 2:
            return needs_ffmpeg(now) and (
                _has_changes_of_track(path) or _decoded_frames(path) == length
            )
        claim = audio.claim(Source(path))
        return isinstance(claim, Header) and claim.frames == length
    if (before["start"], before["duration"]) == (now["start"], now["duration"]):
        return True
    had_no_start = before["start"] == 0 != now["start"]  # its times were in an unknown column
    return bool(_is_whole(before) or had_no_start or (version == 1 and needs_ffmpeg(now)))


def _is_whole(cut: Cut) -> bool:
    return bool(cut["duration"] == cut.get("recording", cut)["duration"])


def _letters(text: str) -> str:
    """Return the letters and digits, without their case and accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.upper().casefold())))


def _describe(before: Cut, now: Cut) -> str | None:
    if about(before).text != about(now).text:
        return f"{now['id']} says {about(now).text!r}, not {about(before).text!r}"
    if abs(before["duration"] - now["duration"]) > 0.005:
        return f"{now['id']} lasts {now['duration']:.2f} s, not {before['duration']:.2f} s"
    return _other_samples(now)
