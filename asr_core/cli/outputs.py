"""The folder that `asr transcribe` writes to, which knows what is done."""

import hashlib
import json
import os
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from asr_core import __version__
from asr_core.errors import Refused
from asr_core.lm.cache import ArpaFile
from asr_core.storage import files
from asr_core.text import TextConfig

RECORD = ".transcribed.jsonl"


def output_names(recordings: dict[Path, Path]) -> dict[Path, str]:
    """Each one's path within its folder, without the suffix. Where two agree, more of it stays."""
    names = {path: str(inner.with_suffix("")) for path, inner in recordings.items()}
    for longer in (lambda x: str(recordings[x]), lambda x: os.path.realpath(x).lstrip("/")):
        counts = Counter(names.values())
        names = {path: longer(path) if counts[x] > 1 else x for path, x in names.items()}
    return names


class _Audio:
    """Identifies a recording as it was when this was made."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.stamp = self._read_stamp()

    @cached_property
    def sha256(self) -> str | None:
        """None for a pipe, and for a file that cannot be read or has changed meanwhile."""
        with suppress(OSError):
            digest = files.sha256(self._path) if self._path.is_file() else None
            if self._read_stamp() == self.stamp:
                return digest
        return None

    def is_that_of(self, record: dict[str, object]) -> bool:
        """The file is only read if its size or one of its times differs from the record's."""
        if (digest := record.get("audio_sha256")) is None:
            return False
        return record.get("stamp") == self.stamp or digest == self.sha256

    def _read_stamp(self) -> list[int] | None:
        with suppress(OSError):
            found = self._path.stat()
            return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
        return None


class Outputs:
    """A file is replaced only if it is as we wrote it, and what it is made from has changed.

    `model` is the checkpoint's digest, and `options` are those of the `Recognizer`.
    """

    def __init__(self, folder: Path, model: str, options: dict[str, Any]) -> None:
        files.make_folder(folder, "--output")
        self._folder, self._settings = folder, _digest(model, options)
        self._counts = Counter[str]()
        self._audio: dict[Path, _Audio] = {}
        self._records = defaultdict[str, dict[str, dict[str, object]]](dict)
        with suppress(FileNotFoundError), (folder / RECORD).open("rb") as lines:
            for line in lines:
                with suppress(ValueError, LookupError, TypeError):  # torn by a kill
                    record = json.loads(line)
                    self._records[record["output"]][record["sha256"]] = record

    def needs(self, name: str, audio: Path) -> bool:
        """Ask before the recording is read, since it may be growing."""
        if audio not in self._audio:
            self._audio[audio] = _Audio(audio)
        state = self._state(self._fitting(name), audio)
        self._counts[state] += 1
        return state in ("missing", "outdated")

    def write(self, name: str, text: str, audio: Path) -> None:
        name = self._fitting(name)
        if self._state(name, audio) == "edited":  # since `needs` was asked, perhaps hours ago
            self._counts["edited"] += 1
            return
        digest = hashlib.sha256(text.encode()).hexdigest()
        record = {"output": name, "sha256": digest, "audio": os.path.realpath(audio)}
        inputs = {
            "stamp": self._audio[audio].stamp,
            "audio_sha256": self._audio[audio].sha256,
            "settings": self._settings,
        }
        # The record comes first, so that no kill leaves a file that seems to be somebody else's.
        with (self._folder / RECORD).open("a") as lines:
            lines.write("\n" + json.dumps(record | inputs))
        files.make_folder((self._folder / name).parent, "--output")
        files.write_text(self._folder / name, text)
        self._counts["written"] += 1

    def summary(self) -> str:
        written, done, edited = (self._counts[x] for x in ("written", "done", "edited"))
        text = f"Wrote {written} files to {self._folder}; {done} were done before."
        if edited:
            text += f" Kept {edited} that were edited or are not ours. Delete one to redo it."
        return text

    def _fitting(self, name: str) -> str:
        """An output's suffix may be longer than its recording's, whose name was at the limit."""
        return str(Path(name).with_name(files.fitting(self._folder / name).name))

    def _state(self, name: str, audio: Path) -> str:
        if not os.path.lexists(path := self._folder / name):
            return "missing"
        if not path.is_file() or not (record := self._records[name].get(files.sha256(path))):
            return "edited"
        source = str(record.get("audio"))
        is_alike = self._audio[audio].is_that_of(record)
        has_moved = is_alike and not os.path.exists(source)
        if source != os.path.realpath(audio) and not has_moved:
            raise Refused(f"{path} is the transcript of {source}. Move it away.")
        return "done" if is_alike and record.get("settings") == self._settings else "outdated"


def _digest(model: str, options: dict[str, Any]) -> str:
    """Of all that the words depend on, apart from the audio."""
    chosen = {key: value for key, value in options.items() if value is not None}
    for key in chosen.keys() & {"lm", "lexicon", "hotwords"}:
        path = Path(chosen[key]).expanduser()
        if path.is_fifo():  # as from <(...): reading it here would leave nothing for the search
            chosen[key] = uuid.uuid4().hex
        elif key == "lm" and path.is_file():
            chosen[key] = ArpaFile(path, TextConfig()).sha256
        elif path.is_file() and os.access(path, os.R_OK):
            chosen[key] = files.sha256(path)
    relevant = sorted(x for x in chosen.items() if x[0] not in ("device", "trust_code"))
    return hashlib.sha256(ascii((__version__, model, relevant)).encode()).hexdigest()[:16]
