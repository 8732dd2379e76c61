"""Noticing that the recordings of a prepared set have been replaced, without decoding them."""

import json
import os
import zlib
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from asr_core.storage import files
from asr_core.system import threads

LIST = "recordings.jsonl"  # in a set: the files that were measured for it
Change = Literal["replaced", "gone"]
_END_BYTES = 4096
_NUM_THREADS = 8  # A network file system answers each request slowly.
_CHUNK_SIZE = 256


def describe(path: Path) -> str:
    """Return the line of a set's list for the recording at `path`."""
    size, time = files.size_and_mtime(path) or (None, None)
    return json.dumps([str(path), size, time, _checksum_of_ends(path)]) + "\n"


def find_change(set_folder: Path) -> Change | None:
    """Return whether recordings of `set_folder` have been replaced or have gone, or None.

    If most have gone, that is no change: their storage is away, or only the texts are wanted.
    """
    counts = Counter[Change | None]()
    with (set_folder / LIST).open(encoding="utf-8") as lines, threads.Pool(_NUM_THREADS) as pool:
        while block := list(islice(lines, _NUM_THREADS * _CHUNK_SIZE)):
            chunks = [block[n : n + _CHUNK_SIZE] for n in range(0, len(block), _CHUNK_SIZE)]
            for changes in pool.map(_check_lines, chunks):
                counts.update(changes)
            if counts["replaced"]:
                return "replaced"
    return "gone" if 0 < 2 * counts["gone"] <= counts.total() else None


def _check_lines(lines: list[str]) -> list[Change | None]:
    return [_check_file(*json.loads(line)) for line in lines]


def _check_file(
    name: str, size: int | None, time: int | None, checksum: int | None
) -> Change | None:
    path = Path(name)
    stamp = files.size_and_mtime(path)
    if stamp is None:
        return "gone"
    if stamp == (size, time):
        return None
    # A copy has another time. Its size and its ends settle its length and its channels.
    is_copy = stamp[0] == size and _checksum_of_ends(path) == checksum
    return None if is_copy else "replaced"


def _checksum_of_ends(path: Path) -> int | None:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        start = file.read(_END_BYTES)
        file.seek(max(0, os.fstat(file.fileno()).st_size - _END_BYTES))
        return zlib.crc32(start + file.read(_END_BYTES))
    return None
