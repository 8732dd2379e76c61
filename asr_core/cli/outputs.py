"""The folder that `asr transcribe` writes to, with a record of what is done."""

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
from asr_core.corpora.transcribed import RECORD_FILE, read_record
from asr_core.errors import Refused
from asr_core.lm.cache import ArpaFile
from asr_core.storage import files
from asr_core.text import TextConfig


def output_names(recordings: dict[Path, Path]) -> dict[Path, str]:
    """Return a distinct name for the outputs of each of `recordings`.

    That maps each recording to its path within the folder that was given, which without its suffix
    is the name. Names that collide keep their suffixes, or failing that become full paths.
    """
    names = {path: str(inner.with_suffix("")) for path, inner in recordings.items()}
    counts = Counter(names.values())
    for path, name in names.items():
        if counts[name] > 1:
            names[path] = str(recordings[path])
    counts = Counter(names.values())
    for path, name in names.items():
        if counts[name] > 1:
            names[path] = os.path.realpath(path).lstrip("/")
    return names


class _AudioIdentity:
    """A recording's identity at the time when this object was made."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.stamp = self._read_stamp()

    @cached_property
    def sha256(self) -> str | None:
        """The file's digest, or None if it is a pipe, cannot be read or has changed meanwhile."""
        with suppress(OSError):
            digest = files.sha256(self._path) if self._path.is_file() else None
            if self._read_stamp() == self.stamp:
                return digest
        return None

    def matches(self, record: dict[str, object]) -> bool:
        """Return whether `record` is of this audio, which is read only if its stamp differs."""
        digest = record.get("audio_sha256")
        if digest is None:
            return False
        return record.get("stamp") == self.stamp or digest == self.sha256

    def _read_stamp(self) -> list[int] | None:
        with suppress(OSError):
            stat = self._path.stat()
            return [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return None


class OutputFolder:
    """A folder of transcripts, in which only those that are outdated and unedited are replaced.

    Args:
        folder: The folder, which is created if need be.
        model: The checkpoint's digest.
        options: The arguments of the `Recognizer`, and any others that change the files.
    """

    def __init__(self, folder: Path, model: str, options: dict[str, Any]) -> None:
        files.make_folder(folder, "--output")
        self._folder = folder
        self._settings = _digest_settings(model, options)
        self._counts = Counter[str]()
        self._audio: dict[Path, _AudioIdentity] = {}
        self._records = defaultdict[str, dict[str, dict[str, object]]](dict)
        for record in read_record(folder):
            self._records[record["output"]][record["sha256"]] = record

    def needs(self, name: str, audio: Path) -> bool:
        """Return whether the transcript `name` of `audio` is missing or outdated.

        Call this before the recording is read, since it may be growing.
        """
        if audio not in self._audio:
            self._audio[audio] = _AudioIdentity(audio)
        state = self._state(self._shorten_name(name), audio)
        self._counts[state] += 1
        return state in ("missing", "outdated")

    def write(self, name: str, text: str, audio: Path) -> None:
        """Write `text` as the transcript `name` of `audio`, unless that file has been edited."""
        name = self._shorten_name(name)
        # The file may have been edited since `needs` was asked, which can be hours ago.
        if self._state(name, audio) == "edited":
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
        with (self._folder / RECORD_FILE).open("a") as lines:
            lines.write("\n" + json.dumps(record | inputs))
        files.make_folder((self._folder / name).parent, "--output")
        files.write_text(self._folder / name, text)
        self._counts["written"] += 1

    def summarize(self) -> str:
        """Return a sentence that counts the files written, skipped and left as edited."""
        written = self._counts["written"]
        done = self._counts["done"]
        edited = self._counts["edited"]
        text = f"Wrote {written} files to {self._folder}; {done} were done before."
        if edited:
            text += f" Kept {edited} that were edited or are not ours. Delete one to redo it."
        return text

    def _shorten_name(self, name: str) -> str:
        """Fit `name` to the file system, as its suffix may be longer than its recording's."""
        return str(Path(name).with_name(files.shorten_name(self._folder / name).name))

    def _state(self, name: str, audio: Path) -> str:
        """Return "missing", "edited", "outdated" or "done". Refuse another recording's file."""
        path = self._folder / name
        if not os.path.lexists(path):
            return "missing"
        record = self._records[name].get(files.sha256(path)) if path.is_file() else None
        if not record:
            return "edited"
        source = str(record.get("audio"))
        is_same_audio = self._audio[audio].matches(record)
        has_moved = is_same_audio and not os.path.exists(source)
        if source != os.path.realpath(audio) and not has_moved:
            raise Refused(f"{path} is the transcript of {source}. Move it away.")
        if has_moved and name.endswith(".csv"):  # A table names its recording.
            return "outdated"
        is_current = is_same_audio and record.get("settings") == self._settings
        return "done" if is_current else "outdated"


def _digest_settings(model: str, options: dict[str, Any]) -> str:
    """Return a digest of all that the words depend on, apart from the audio."""
    given = {key: value for key, value in options.items() if value is not None}
    for key in given.keys() & {"lm", "lexicon", "hotwords"}:
        path = Path(given[key]).expanduser()
        if path.is_fifo():  # Reading a pipe, as from <(...), would leave nothing for the search.
            given[key] = uuid.uuid4().hex
        elif key == "lm" and path.is_file():
            given[key] = ArpaFile(path, TextConfig()).sha256
        elif path.is_file() and os.access(path, os.R_OK):
            given[key] = files.sha256(path)
    relevant = sorted(item for item in given.items() if item[0] not in ("device", "trust_code"))
    return hashlib.sha256(ascii((__version__, model, relevant)).encode()).hexdigest()[:16]
