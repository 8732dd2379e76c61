"""Writing files so that a crash leaves no half of one, and nobody else's file is lost."""

import errno
import hashlib
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.storage.locks import Lock

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SCRATCH = ".asr-partial-"
_NAME_BYTES = 255  # on most file systems
_LEASE_BYTES = 64  # A lock's lease, and the files with which filelock breaks that, extend its name.


def fitting(path: Path, *, spare: int = 0) -> Path:
    """Return `path`, with its name shortened if the file system would find it too long.

    A shortened name keeps its suffix, and has a digest of the whole name in place of the end of its
    stem. `spare` bytes are left free, for names that are made from this one.
    """
    name = os.fsencode(path.name)
    limit = _longest_name(path.parent) - spare
    if len(name) <= limit:
        return path
    suffix = path.suffix if len(path.suffix) <= 16 else ""
    ending = f"~{hashlib.sha256(name).hexdigest()[:8]}{suffix}"
    start = name[: limit - len(os.fsencode(ending))].decode(errors="ignore")
    return path.with_name(start + ending)


def hidden_beside(path: Path, suffix: str, *, spare: int = 0) -> Path:
    """Return `.<name><suffix>` in the folder of `path`, shortened if that is too long."""
    return fitting(path.with_name(f".{path.name}{suffix}"), spare=spare)


def _longest_name(folder: Path) -> int:
    """Return the limit in bytes, also for a folder that is still to be made."""
    for each in (folder, *folder.parents):
        with suppress(OSError):
            limit = os.pathconf(each, "PC_NAME_MAX")
            return limit if 0 < limit < _NAME_BYTES else _NAME_BYTES
    return _NAME_BYTES


def sync(path: Path) -> None:
    """Force a file's contents, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    temporary = hidden_beside(path, f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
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
    if is_in_use(folder):
        raise Refused(f"{folder} is in use. Name a new or an empty folder.")


def free_name(path: Path) -> Path:
    """Return the first of `name~1`, `name~2`, ... that is not taken."""
    names = (fitting(path.with_name(f"{path.name}~{number}")) for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def is_in_use(folder: Path) -> bool:
    """Whether it is anything but absent or empty. What a killed writer has left does not count."""
    if not folder.is_dir():
        return os.path.lexists(folder)
    return any(not path.name.startswith(_SCRATCH) for path in folder.iterdir())


@contextmanager
def adding_to(folder: Path, replaces: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files move to `folder` if the block succeeds and writes any.

    This is for folders in which users may keep files too. Of those that are there, only the ones
    named in `replaces` go, in that order. The new ones arrive in the opposite order, so the first
    name can mark a complete set. Each gets the mode that the umask gives.
    """
    home = folder if folder.is_dir() else folder.parent  # a folder may be a mount point
    scratch = home / f"{_SCRATCH}{uuid.uuid4().hex}"
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if any(scratch.iterdir()):
            _move_files(scratch, folder, list(replaces))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _move_files(scratch: Path, folder: Path, replaces: list[str]) -> None:
    names = sorted(path.name for path in scratch.iterdir())
    for name in names:
        if name not in replaces and os.path.lexists(folder / name):
            raise Refused(f"{folder / name} is in the way. Move it, or name another folder.")
        (scratch / name).chmod(scratch.stat().st_mode & 0o666)
        sync(scratch / name)
    if not folder.exists():
        sync(scratch)
        scratch.rename(folder)
        sync(folder.parent)
        return
    for name in replaces:
        (folder / name).unlink(missing_ok=True)
    for name in reversed(dict.fromkeys([*replaces, *names])):
        if name in names:
            (scratch / name).rename(folder / name)
    sync(folder)


def lock_beside(path: Path) -> Lock:
    """A lock for making `path`. It does not outlive its holder."""
    return Lock(hidden_beside(path, ".lock", spare=_LEASE_BYTES))


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that is synced and renamed to `folder` if the block succeeds.

    The caller is the only writer, and all that `folder` holds is lost. For a folder that a user
    names or looks into, see `adding_to`.
    """
    with scratch_for(folder) as partial:
        yield partial
        publish(partial, folder)


@contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """Yield an empty hidden folder beside `folder`, which is removed unless it is published."""
    partial = hidden_beside(folder, ".partial")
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
    replaced = hidden_beside(folder, ".replaced")
    for path in [*partial.iterdir(), partial]:
        sync(path)
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    partial.rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)
