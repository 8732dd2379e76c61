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

from asr_core.data.cuts import Cut, file_of, files_of, place_of
from asr_core.data.sources import to_lhotse
from asr_core.errors import Stopped
from asr_core.storage import files

VERSION = 3  # `upgrade.py` says how the earlier ones differ
CUTS, INFO, LEFT_OUT = "cuts.jsonl", "info.json", "left_out.tsv"
LINE_CHECKSUMS = "line_checksums.npy"
_SAMPLED_TEXTS = 5000


class DamagedSet(Stopped):
    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(folder, problem)
        self.folder, self.problem = folder, problem

    def __str__(self) -> str:
        return (
            f"The prepared set {self.folder} has been damaged ({self.problem}). "
            "The next start prepares it again."
        )


class About(NamedTuple):
    """What a manifest says of an utterance, apart from its audio."""

    text: str
    speaker: str | None
    language: str | None
    columns: dict[str, Any]


class Manifest:
    """A prepared data set.

    Nothing is memory-mapped, since a mapped file that is cut short kills its reader with SIGBUS.
    """

    crop_seconds: float | None = None
    is_drawn = False  # held out by `split_dev`, so audio that cannot be read is not scored

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.info: dict[str, Any] = files.read_json(folder / INFO)
            self.fingerprint: str = self.info["fingerprint"]  # of ids, durations and texts alone
            self.filtered: int = self.info["filtered"]
            self.unreadable: dict[str, dict[str, Any]] = self.info["unreadable"]
            self.milliseconds = np.load(folder / "milliseconds.npy")
            self.characters = np.load(folder / "characters.npy")
            parts = folder / "parts.npy"  # for data.weights: each row's place in data.train
            self.parts = np.load(parts) if parts.exists() else None
            self._offsets = _Column(folder / "offsets.npy", "q")
            self._checksums = _Column(folder / LINE_CHECKSUMS, "I")
            self._file = _open_for(self, folder / CUTS)
            self._size = os.fstat(self._file).st_size
        except (FileNotFoundError, ValueError, LookupError, TypeError, EOFError) as error:
            raise DamagedSet(folder, f"{type(error).__name__}: {error}") from error

    def __len__(self) -> int:
        return len(self.milliseconds)

    def crop(self, seconds: float | None) -> None:
        """From now on no utterance counts, or is read, as longer than this."""
        if seconds:
            self.crop_seconds = seconds
            self.milliseconds = self.milliseconds.clip(max=round(1000 * seconds))

    @property
    def hours(self) -> float:
        return float(self.milliseconds.sum(dtype=np.int64)) / 3.6e6

    @property
    def hours_left_out(self) -> dict[str, float]:
        """By cause. Audio of an unknown length counts as long as the average utterance."""
        return {cause: x / 3600 for cause, x in self.info["seconds_left_out"].items()}

    @property
    def share_left_out(self) -> float:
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
        contents = cache(_digest_of_contents)
        for cut in map(self.entry, range(len(self))):
            audio = [contents(path) for path in files_of(cut)]
            span = cut["start"], cut["duration"]
            digest.update(json.dumps([cut["id"], about(cut), place_of(cut), span, audio]).encode())
        return digest.hexdigest()

    def cut(self, index: int) -> DataCut:
        return to_lhotse(self.entry(index), plain_if_possible=True)

    def about(self, index: int) -> About:
        return about(self.entry(index))

    def id(self, index: int) -> str:
        return str(self.entry(index)["id"])

    def text(self, index: int) -> str:
        return str(self.entry(index)["supervisions"][0]["text"])

    def speaker(self, index: int) -> str | None:
        return self.entry(index)["supervisions"][0].get("speaker")

    def audio_path(self, index: int) -> Path:
        return file_of(self.entry(index))

    def texts(self) -> Iterator[str]:
        return map(self.text, range(len(self)))

    def some_texts(self) -> Iterator[str]:
        """All, or of a large set an even sample."""
        return map(self.text, range(0, len(self), 1 + len(self) // _SAMPLED_TEXTS))

    def left_out(self) -> Iterator[tuple[str, str]]:
        """The id and the reason of each utterance that was listed, and is not here."""
        with (self.folder / LEFT_OUT).open(encoding="utf-8") as lines:
            yield from (line.rstrip("\n").partition("\t")[::2] for line in lines)

    def entry(self, index: int) -> Cut:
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
                os.utime(path)  # so that the next start reads it, however large it is
        raise DamagedSet(self.folder, f"line {index + 1} of {CUTS} is not as it was written")


class _Column:
    """A .npy file of one dimension, which is read a few numbers at a time."""

    def __init__(self, path: Path, code: str) -> None:
        self._file, self._code, self._width = _open_for(self, path), code, struct.calcsize(code)
        with open(self._file, "rb", closefd=False) as file:
            npy.read_magic(file)
            npy.read_array_header_1_0(file)
            self._start = file.tell()

    def read(self, index: int, count: int) -> tuple[int, ...]:
        content = os.pread(self._file, count * self._width, self._start + index * self._width)
        return struct.unpack(self._code * count, content)


def _open_for(owner: object, path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    weakref.finalize(owner, os.close, descriptor)
    return descriptor


def _digest_of_contents(path: Path) -> str | None:
    with suppress(OSError):
        return files.sha256(path)
    return None


def count_rows(folder: Path) -> int:
    """Of a set that may be damaged, by whichever of its files are whole."""
    for name, extra in (("milliseconds", 0), ("characters", 0), ("offsets", 1)):
        with suppress(Exception):  # NumPy raises all kinds for a damaged header
            return len(np.load(folder / f"{name}.npy", mmap_mode="r")) - extra
    with (folder / CUTS).open("rb") as lines:
        return sum(1 for _ in lines)


def about(cut: Cut) -> About:
    said = cut["supervisions"][0]
    return About(said["text"], said.get("speaker"), said.get("language"), said.get("custom", {}))


def write_manifest(folder: Path, cuts: Iterable[Cut]) -> str:
    """Stream `cuts` and their index into `folder`, and return their fingerprint."""
    offsets, milliseconds, characters = array("q", [0]), array("i"), array("i")
    parts, checksums, fingerprint = array("h"), array("I"), hashlib.sha256()
    with (folder / CUTS).open("wb") as file:
        for cut in cuts:
            line = json.dumps(cut).encode() + b"\n"
            offsets.append(offsets[-1] + file.write(line))
            checksums.append(zlib.crc32(line))
            milliseconds.append(_milliseconds(cut))
            characters.append(len(cut["supervisions"][0]["text"]))
            if "part" in cut.get("custom", ()):
                parts.append(cut["custom"]["part"])
            fingerprint.update(_identity(cut))
    _save(folder / "offsets.npy", offsets)
    _save(folder / LINE_CHECKSUMS, checksums)
    _save(folder / "milliseconds.npy", milliseconds)
    _save(folder / "characters.npy", characters)
    if len(parts) == len(characters):
        _save(folder / "parts.npy", parts)
    return fingerprint.hexdigest()


def fingerprint_of(cuts: Iterable[Cut]) -> str:
    fingerprint = hashlib.sha256()
    for cut in cuts:
        fingerprint.update(_identity(cut))
    return fingerprint.hexdigest()


def _milliseconds(cut: Cut) -> int:
    return max(1, round(float(cut["duration"]) * 1000))


def _identity(cut: Cut) -> bytes:
    return f"{cut['id']}\t{_milliseconds(cut)}\t{cut['supervisions'][0]['text']}\n".encode()


def _save(path: Path, numbers: "array[int]") -> None:
    """As `np.save` does, whose error on a full disk does not say that the disk is full."""
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(np.asarray(numbers)))
        file.write(numbers)
