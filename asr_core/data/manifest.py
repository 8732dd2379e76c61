"""A lhotse cut manifest with an index, so that any utterance is one read away."""

import hashlib
import json
import os
import struct
import weakref
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lhotse.cut.data import DataCut
from numpy.lib import format as npy

from asr_core.data.cuts import Cut, get_main_file, list_files, locate_in_file
from asr_core.data.sources import to_lhotse
from asr_core.errors import Stopped
from asr_core.storage import files

VERSION = 3  # `asr_core.data.upgrade` says how the earlier ones differ.
CUTS = "cuts.jsonl"
INFO = "info.json"
LEFT_OUT = "left_out.tsv"
LINE_CHECKSUMS = "line_checksums.npy"
_SAMPLED_ROWS = 5000


class DamagedSet(Stopped):
    """A file of the prepared set in `folder` is missing, or is not as it was written."""

    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(folder, problem)
        self.folder = folder
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"The prepared set {self.folder} has been damaged ({self.problem}). "
            "The next start prepares it again."
        )


class UtteranceInfo(NamedTuple):
    """The transcript of an utterance, and its other labels."""

    text: str
    speaker: str | None
    language: str | None
    columns: dict[str, Any]


class Manifest:
    """A prepared data set, with random access to its rows.

    Nothing is memory-mapped, since a mapped file that is cut short kills its reader with SIGBUS.

    Args:
        folder: The folder that preparation has written.

    Attributes:
        fingerprint: A digest of the ids, durations and texts alone.
        unreadable: The details of each listed utterance that has no usable audio, by id.
        milliseconds: Each row's duration.
        characters: The length of each row's text.
        parts: Each row's index in `data.train`, if the set was prepared for `data.weights`.
        crop_seconds: The length to which utterances are cropped, if they are.
        is_drawn: True if `split_dev` has held the set out. Audio that cannot be read is then not
            scored.
    """

    crop_seconds: float | None = None
    is_drawn = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.info: dict[str, Any] = files.read_json(folder / INFO)
            self.fingerprint: str = self.info["fingerprint"]
            self.filtered: int = self.info["filtered"]
            self.unreadable: dict[str, dict[str, Any]] = self.info["unreadable"]
            self.milliseconds = np.load(folder / "milliseconds.npy")
            self.characters = np.load(folder / "characters.npy")
            parts = folder / "parts.npy"
            self.parts = np.load(parts) if parts.exists() else None
            self._offsets = _NpyReader(folder / "offsets.npy", "q")
            self._checksums = _NpyReader(folder / LINE_CHECKSUMS, "I")
            self._file = _open_for(self, folder / CUTS)
            self._size = os.fstat(self._file).st_size
        except (FileNotFoundError, ValueError, LookupError, TypeError, EOFError) as error:
            raise DamagedSet(folder, f"{type(error).__name__}: {error}") from error

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self.milliseconds)

    def crop(self, seconds: float | None) -> None:
        """Count and read no utterance as longer than `seconds`. None changes nothing."""
        if seconds:
            self.crop_seconds = seconds
            self.milliseconds = self.milliseconds.clip(max=round(1000 * seconds))

    @property
    def hours(self) -> float:
        """The total duration of the rows, in hours."""
        return float(self.milliseconds.sum(dtype=np.int64)) / 3.6e6

    @property
    def hours_left_out(self) -> dict[str, float]:
        """The hours left out, by cause. Audio of an unknown length counts as an average row."""
        return {cause: seconds / 3600 for cause, seconds in self.info["seconds_left_out"].items()}

    @property
    def share_left_out(self) -> float:
        """The share of the listed hours that is left out, from 0 to 1."""
        hours = sum(self.hours_left_out.values())
        return hours / (hours + self.hours)

    def identity(self) -> str:
        """Return a digest of all that a result on this set depends on, wherever its files lie.

        It covers the rows, those without audio too, and the bytes of each recording. They are read
        for it, so it is meant for dev and test sets.
        """
        digest = hashlib.sha256(json.dumps([self.is_drawn, self.crop_seconds]).encode())
        for name, details in self.unreadable.items():
            speaker = details.get("where", {}).get("speaker")
            digest.update(json.dumps([name, details["text"], speaker]).encode())
        hash_file = cache(_hash_if_readable)
        for cut in self.entries():
            audio = [hash_file(path) for path in list_files(cut)]
            span = cut["start"], cut["duration"]
            row = [cut["id"], get_utterance_info(cut), locate_in_file(cut), span, audio]
            digest.update(json.dumps(row).encode())
        return digest.hexdigest()

    def cut(self, index: int) -> DataCut:
        """Return the row `index` as a lhotse cut."""
        return to_lhotse(self.entry(index), plain_if_possible=True)

    def about(self, index: int) -> UtteranceInfo:
        """Return the text, the speaker, the language and the columns of the row `index`."""
        return get_utterance_info(self.entry(index))

    def id(self, index: int) -> str:
        """Return the id of the row `index`."""
        return str(self.entry(index)["id"])

    def text(self, index: int) -> str:
        """Return the normalised transcript of the row `index`."""
        return str(self.entry(index)["supervisions"][0]["text"])

    def speaker(self, index: int) -> str | None:
        """Return the speaker of the row `index`, or None if that is unknown."""
        return self.entry(index)["supervisions"][0].get("speaker")

    def audio_path(self, index: int) -> Path:
        """Return the file with the audio, or the stored features, of the row `index`."""
        return get_main_file(self.entry(index))

    def texts(self) -> Iterator[str]:
        """Yield the transcripts of all rows, in order."""
        return map(self.text, range(len(self)))

    def sample_rows(self) -> range:
        """Return the indices of all rows, or of an even sample of them if the set is large."""
        return range(0, len(self), 1 + len(self) // _SAMPLED_ROWS)

    def sample_texts(self) -> Iterator[str]:
        """Yield the transcripts of `sample_rows`."""
        return map(self.text, self.sample_rows())

    def left_out(self) -> Iterator[tuple[str, str]]:
        """Yield the id and the reason for each utterance that was listed, and is not in the set."""
        with (self.folder / LEFT_OUT).open(encoding="utf-8") as lines:
            for line in lines:
                name, _, reason = line.rstrip("\n").partition("\t")
                yield name, reason

    def entries(self) -> Iterator[Cut]:
        """Yield the serialised cuts of all rows, in order."""
        return map(self.entry, range(len(self)))

    def entry(self, index: int) -> Cut:
        """Return the serialised cut of the row `index`, after verifying its checksum."""
        if not 0 <= index < len(self):
            raise IndexError(f"{self.folder} has no row {index}.")
        with suppress(struct.error, ValueError):
            start, end = self._offsets.read(index, 2)
            if 0 <= start < end <= self._size:
                line = os.pread(self._file, end - start, start)
                if self._checksums.read(index, 1) == (zlib.crc32(line),):
                    entry: Cut = json.loads(line)
                    return entry
        for path in (self.folder / CUTS, *self.folder.glob("*.npy")):
            with suppress(OSError):
                os.utime(path)  # This makes the next start verify it, however large it is.
        raise DamagedSet(self.folder, f"line {index + 1} of {CUTS} is not as it was written")


class _NpyReader:
    """A .npy file of one dimension, which is read a few numbers at a time."""

    def __init__(self, path: Path, code: str) -> None:
        self._file = _open_for(self, path)
        self._code = code
        self._width = struct.calcsize(code)
        with open(self._file, "rb", closefd=False) as file:
            npy.read_magic(file)
            npy.read_array_header_1_0(file)
            self._start = file.tell()

    def read(self, index: int, count: int) -> tuple[int, ...]:
        content = os.pread(self._file, count * self._width, self._start + index * self._width)
        return struct.unpack(self._code * count, content)


def _open_for(owner: object, path: Path) -> int:
    """Return a descriptor that is closed when `owner` is garbage-collected."""
    descriptor = os.open(path, os.O_RDONLY)
    weakref.finalize(owner, os.close, descriptor)
    return descriptor


def _hash_if_readable(path: Path) -> str | None:
    with suppress(OSError):
        return files.sha256(path)
    return None


def count_rows(folder: Path) -> int:
    """Count the rows of the set in `folder`, which may be damaged, by any file that is intact."""
    for name, extra in (("milliseconds", 0), ("characters", 0), ("offsets", 1)):
        with suppress(Exception):  # NumPy raises all kinds of errors for a damaged header.
            return len(np.load(folder / f"{name}.npy", mmap_mode="r")) - extra
    with (folder / CUTS).open("rb") as lines:
        return sum(1 for _ in lines)


def get_utterance_info(cut: Cut) -> UtteranceInfo:
    """Return the text, the speaker, the language and the columns of `cut`."""
    supervision = cut["supervisions"][0]
    return UtteranceInfo(
        supervision["text"],
        supervision.get("speaker"),
        supervision.get("language"),
        supervision.get("custom", {}),
    )


def write_manifest(folder: Path, cuts: Iterable[Cut]) -> str:
    """Stream `cuts` and their index into `folder`, and return their fingerprint."""
    offsets = array("q", [0])
    milliseconds = array("i")
    characters = array("i")
    parts = array("h")
    checksums = array("I")
    fingerprint = hashlib.sha256()
    with (folder / CUTS).open("wb") as file:
        for cut in cuts:
            line = json.dumps(cut).encode() + b"\n"
            offsets.append(offsets[-1] + file.write(line))
            checksums.append(zlib.crc32(line))
            milliseconds.append(_duration_ms(cut))
            characters.append(len(cut["supervisions"][0]["text"]))
            if "part" in cut.get("custom", ()):
                parts.append(cut["custom"]["part"])
            fingerprint.update(_fingerprint_line(cut))
    _save_array(folder / "offsets.npy", offsets)
    _save_array(folder / LINE_CHECKSUMS, checksums)
    _save_array(folder / "milliseconds.npy", milliseconds)
    _save_array(folder / "characters.npy", characters)
    if len(parts) == len(characters):
        _save_array(folder / "parts.npy", parts)
    return fingerprint.hexdigest()


def compute_fingerprint(cuts: Iterable[Cut]) -> str:
    """Return the digest of the ids, durations and texts of `cuts`."""
    fingerprint = hashlib.sha256()
    for cut in cuts:
        fingerprint.update(_fingerprint_line(cut))
    return fingerprint.hexdigest()


def _duration_ms(cut: Cut) -> int:
    return max(1, round(float(cut["duration"]) * 1000))


def _fingerprint_line(cut: Cut) -> bytes:
    return f"{cut['id']}\t{_duration_ms(cut)}\t{cut['supervisions'][0]['text']}\n".encode()


def _save_array(path: Path, numbers: "array[int]") -> None:
    """Write a .npy file. The error of `np.save` on a full disk would not name that cause."""
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(np.asarray(numbers)))
        file.write(numbers)
