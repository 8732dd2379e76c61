"""A lhotse cut manifest with an index, so that any utterance is one read away."""

import hashlib
import json
import os
import weakref
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lhotse.cut.data import DataCut
from lhotse.cut.set import deserialize_cut

from asr_core import files
from asr_core.data.cuts import Cut, file_of

VERSION = 1
LEFT_OUT = "left_out.tsv"


class About(NamedTuple):
    """What a manifest says of an utterance, apart from its audio."""

    text: str
    speaker: str | None
    language: str | None
    columns: dict[str, Any]


class Manifest:
    """A prepared data set. The index is memory-mapped, so all processes share one copy."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        info = files.read_json(folder / "info.json")
        self.fingerprint: str = info["fingerprint"]  # of ids, durations and texts; not of paths
        self.filtered: int = info["filtered"]
        self.unreadable: dict[str, dict[str, Any]] = info["unreadable"]
        self.milliseconds = np.load(folder / "milliseconds.npy", mmap_mode="r")
        self.characters = np.load(folder / "characters.npy", mmap_mode="r")
        self.has_columns: bool = info.get("columns", False)  # before 0.3 they were dropped
        parts = folder / "parts.npy"  # for data.weights: each row's place in data.train
        self.parts = np.load(parts, mmap_mode="r") if parts.exists() else None
        self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
        self._file = os.open(folder / "cuts.jsonl", os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def __len__(self) -> int:
        return len(self.milliseconds)

    @property
    def hours(self) -> float:
        return float(self.milliseconds.sum(dtype=np.int64)) / 3.6e6

    def cut(self, index: int) -> DataCut:
        entry = self.entry(index)
        columns = entry["supervisions"][0].pop("custom", None)  # lhotse takes some for its own
        cut = deserialize_cut(entry)
        cut.supervisions[0].custom = columns
        return cut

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

    def left_out(self) -> Iterator[tuple[str, str]]:
        """The id and the reason of each utterance that was listed, and is not here."""
        if not (self.folder / LEFT_OUT).exists():  # an older folder names the unreadable alone
            yield from ((name, each["reason"]) for name, each in self.unreadable.items())
            return
        with (self.folder / LEFT_OUT).open(encoding="utf-8") as lines:
            yield from (line.rstrip("\n").partition("\t")[::2] for line in lines)

    def entry(self, index: int) -> Cut:
        start, end = map(int, self._offsets[index : index + 2])
        entry: Cut = json.loads(os.pread(self._file, end - start, start))
        return entry


def about(cut: Cut) -> About:
    said = cut["supervisions"][0]
    return About(said["text"], said.get("speaker"), said.get("language"), said.get("custom", {}))


def write_manifest(folder: Path, cuts: Iterable[Cut]) -> str:
    """Stream `cuts` and their index into `folder`, and return their fingerprint."""
    offsets, milliseconds, characters = array("q", [0]), array("i"), array("i")
    parts, fingerprint = array("h"), hashlib.sha256()
    with (folder / "cuts.jsonl").open("wb") as file:
        for cut in cuts:
            text = cut["supervisions"][0]["text"]
            offsets.append(offsets[-1] + file.write(json.dumps(cut).encode() + b"\n"))
            milliseconds.append(max(1, round(cut["duration"] * 1000)))
            characters.append(len(text))
            if "custom" in cut:
                parts.append(cut["custom"]["part"])
            fingerprint.update(f"{cut['id']}\t{milliseconds[-1]}\t{text}\n".encode())
    np.save(folder / "offsets.npy", np.asarray(offsets))
    np.save(folder / "milliseconds.npy", np.asarray(milliseconds))
    np.save(folder / "characters.npy", np.asarray(characters))
    if len(parts) == len(characters):
        np.save(folder / "parts.npy", np.asarray(parts))
    return fingerprint.hexdigest()
