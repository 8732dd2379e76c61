"""A folder of recordings without transcripts."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from asr_core.corpora.entry import Entry
from asr_core.errors import Refused
from asr_core.storage.suffixes import SUFFIXES


def recordings_in(
    folder: Path, on_error: Callable[[OSError], object] | None = None
) -> Iterator[Path]:
    """At any depth, in a fixed order. Hidden files, such as macOS leaves, are passed over."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=on_error or _refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def read_folder(folder: Path) -> Iterator[Entry]:
    return (Entry(str(path), str(path), None) for path in recordings_in(folder))


def _refuse(error: OSError) -> None:
    raise Refused(f"Cannot list {error.filename}: {error.strerror}. Check the storage.")
