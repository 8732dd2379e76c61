"""A lhotse cut manifest with an index, so that any utterance is one read away."""

import hashlib
import json
import os
import weakref
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import MonoCut

from asr_core import files

VERSION = 1


class Manifest:
    """A prepared data set. The index is memory-mapped, so all processes share one copy."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        info = files.read_json(folder / "info.json")
        self.fingerprint: str = info["fingerprint"]  # of ids, durations and texts; not of paths
        self.filtered: int = info["filtered"]
        self.unreadable: dict[str, dict[str, str]] = info["unreadable"]
        self.milliseconds = np.load(folder / "milliseconds.npy", mmap_mode="r")
        self.characters = np.load(folder / "characters.npy", mmap_mode="r")
        self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
        self._file = os.open(folder / "cuts.jsonl", os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def __len__(self) -> int:
        return len(self.milliseconds)

    @property
    def hours(self) -> float:
        return float(self.milliseconds.sum(dtype=np.int64)) / 3.6e6

    def cut(self, index: int) -> MonoCut:
        return MonoCut.from_dict(self._entry(index))

    def id(self, index: int) -> str:
        return str(self._entry(index)["id"])

    def text(self, index: int) -> str:
        return str(self._entry(index)["supervisions"][0]["text"])

    def speaker(self, index: int) -> str | None:
        return self._entry(index)["supervisions"][0].get("speaker")

    def audio_path(self, index: int) -> Path:
        return Path(self._entry(index)["recording"]["sources"][0]["source"])

    def texts(self) -> Iterator[str]:
        return map(self.text, range(len(self)))

    def _entry(self, index: int) -> dict[str, Any]:
        start, end = map(int, self._offsets[index : index + 2])
        entry: dict[str, Any] = json.loads(os.pread(self._file, end - start, start))
        return entry


def write_manifest(folder: Path, cuts: Iterable[MonoCut]) -> str:
    """Stream `cuts` and their index into `folder`, and return their fingerprint."""
    offsets, milliseconds, characters = array("q", [0]), array("i"), array("i")
    fingerprint = hashlib.sha256()
    with (folder / "cuts.jsonl").open("wb") as file:
        for cut in cuts:
            text = cut.supervisions[0].text
            offsets.append(offsets[-1] + file.write(json.dumps(cut.to_dict()).encode() + b"\n"))
            milliseconds.append(max(1, round(cut.duration * 1000)))
            characters.append(len(text))
            fingerprint.update(f"{cut.id}\t{milliseconds[-1]}\t{text}\n".encode())
    np.save(folder / "offsets.npy", np.asarray(offsets))
    np.save(folder / "milliseconds.npy", np.asarray(milliseconds))
    np.save(folder / "characters.npy", np.asarray(characters))
    return fingerprint.hexdigest()
