"""Writing files so that a crash leaves the old contents or the new, never a mixture."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.locks import Lock

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sync(path: Path) -> None:
    """Force a file's contents, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary.write_text(text, encoding="utf-8")
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def read_json_or(path: Path, default: Any) -> Any:
    """For notes that a run can do without: `default` if the file is absent or torn."""
    try:
        return read_json(path)
    except (OSError, ValueError):
        return default


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 18):
            digest.update(chunk)
    return digest.hexdigest()


def stamp(path: Path) -> tuple[int, int] | None:
    """Tells a file from its earlier contents without reading it; None if it is not there."""
    with suppress(OSError):
        return (found := path.stat()).st_size, found.st_mtime_ns
    return None


def make_folder(folder: Path, key: str) -> None:
    """Create the folder that the setting `key` names, or refuse the setting."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(
            f"Cannot create {folder} ({error.strerror}). Set {key} to a folder you can write to."
        ) from error


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refused(f"{folder} is in use. Name a new or an empty folder.")


def lock_beside(path: Path) -> Lock:
    """A lock for making `path`. It does not outlive its holder."""
    return Lock(path.with_name(f".{path.name}.lock"))


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that is synced and renamed to `folder` if the block succeeds.

    The caller is the only writer.
    """
    with scratch_for(folder) as partial:
        yield partial
        publish(partial, folder)


@contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """Yield an empty hidden folder beside `folder`, which is removed unless it is published."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def publish(partial: Path, folder: Path) -> None:
    """Sync `partial`, and rename it to `folder`.

    An existing `folder` is first renamed to `.<name>.replaced`, which is still there, whole, if
    the process dies between the two renames.
    """
    replaced = folder.with_name(f".{folder.name}.replaced")
    for path in [*partial.iterdir(), partial]:
        sync(path)
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    partial.rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)
