"""A folder of recordings without transcripts."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from asr_core.corpora.entry import Entry
from asr_core.errors import Refused
from asr_core.storage.suffixes import SUFFIXES


def list_recordings(
    folder: Path, on_error: Callable[[OSError], object] | None = None
) -> Iterator[Path]:
    """Yield the audio files at any depth under `folder`, in a fixed order.

    Hidden files, such as macOS leaves, are skipped. A folder that cannot be listed is refused,
    unless there is an `on_error` to pass the error to.
    """
    visited = set()  # Links may form a loop.
    for parent, folders, names in os.walk(
        folder, onerror=on_error or refuse_unlisted, followlinks=True
    ):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            folders.clear()
            continue
        visited.add(real_path)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def read_folder(folder: Path) -> Iterator[Entry]:
    """Yield an entry without a transcript for each recording under `folder`."""
    for path in list_recordings(folder):
        yield Entry(str(path), str(path), None)


def refuse_unlisted(error: OSError) -> None:
    """Refuse the folder whose listing has failed with `error`."""
    raise Refused(f"Cannot list {error.filename}: {error.strerror}. Check the storage.")
