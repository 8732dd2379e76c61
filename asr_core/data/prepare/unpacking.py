"""A cache of the audio that Parquet files hold, in a form that can be read in any order.

Parquet compresses many rows together, so one utterance cannot be read from it alone.
"""

import hashlib
import json
import threading
from array import array
from functools import lru_cache
from pathlib import Path

from asr_core.audio import Source, Unreadable
from asr_core.corpora import parquet
from asr_core.storage import cache, files

FOLDER = "parquet"  # in prepared_dir
LIST = "unpacked.jsonl"  # in a set: the files of this cache that it uses
_AUDIO = "audio"  # the recordings of a column, end to end
_OFFSETS = "offsets"


class UnpackedAudio:
    """A thread-safe index of the cells of Parquet files, which it unpacks into `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._lock = threading.Lock()
        self._get_unpacked = lru_cache(64)(self._unpack)

    def find(self, shard: Path, column: str, row: int) -> Source | Unreadable:
        """Return where the bytes in `column` and `row`, from 0, of the file `shard` are."""
        stamp = files.size_and_mtime(shard)
        if stamp is None:
            return Unreadable(f"{shard}: No such file or directory", cause="missing audio")
        with self._lock:
            path, offsets = self._get_unpacked(shard, column, stamp)
        if row + 1 >= len(offsets) or offsets[row] == offsets[row + 1]:
            return Unreadable(f"{shard}, row {row + 1}: its bytes are empty, or cannot be unpacked")
        return Source(path, (offsets[row], offsets[row + 1] - offsets[row]))

    def _unpack(
        self, shard: Path, column: str, stamp: tuple[int, int]
    ) -> tuple[Path, "array[int]"]:
        """Return the unpacked file, and the offsets of its rows.

        It is named after the shard's contents, so a copy of the corpus takes no more space.
        """

        def write_digest(path: Path) -> None:
            path.write_text(files.sha256(shard))

        def write_audio(path: Path) -> None:
            offsets = array("q", [0])
            with path.open("wb") as file:
                for content in parquet.read_audio(shard, column):
                    offsets.append(offsets[-1] + file.write(content or b""))
            path.with_name(_OFFSETS).write_bytes(offsets.tobytes())

        digests = self._folder / "digests"
        digest = cache.get_or_create(digests / _hash(shard, stamp), "sha256", write_digest)
        folder = self._folder / _hash(digest.read_text(), column)
        path = cache.get_or_create(folder, _AUDIO, write_audio)
        return path, array("q", path.with_name(_OFFSETS).read_bytes())


def describe(path: Path) -> str:
    """Return the line of a set's list for the unpacked file at `path`."""
    return json.dumps([str(path), files.size_and_mtime(path)]) + "\n"


def find_damage(set_folder: Path) -> str | None:
    """Return a problem of the unpacked audio of `set_folder`, which takes preparing it again.

    A file is trusted without being read while it has its size and its time.
    """
    with (set_folder / LIST).open(encoding="utf-8") as lines:
        for name, stamp in map(json.loads, lines):
            path = Path(name)
            is_unchanged = stamp and files.size_and_mtime(path) == tuple(stamp)
            if not is_unchanged and cache.verify(path.parent, _AUDIO):
                return f"its audio from Parquet, {path}, is missing or damaged"
    return None


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]
