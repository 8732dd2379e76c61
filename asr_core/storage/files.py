"""Atomic writes of files and folders, which also leave other people's files alone."""

import errno
import hashlib
import itertools
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.storage.locks import Lock

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SCRATCH_PREFIX = ".asr-partial-"
_MAX_NAME_BYTES = 255  # on most file systems
_LEASE_BYTES = 64  # A lock's lease, and the files with which filelock breaks that, extend its name.
_CHUNK_BYTES = 1 << 18


def shorten_name(path: Path, *, spare: int = 0) -> Path:
    """Return `path`, with its name shortened if the file system would find it too long.

    A shortened name keeps its suffix, and has a digest of the full name in place of the end of its
    stem. `spare` bytes are left free, for names that are made from this one.
    """
    name = os.fsencode(path.name)
    limit = _max_name_bytes(path.parent) - spare
    if len(name) <= limit:
        return path
    suffix = path.suffix if len(path.suffix) <= 16 else ""
    ending = f"~{hashlib.sha256(name).hexdigest()[:8]}{suffix}"
    start = name[: limit - len(os.fsencode(ending))].decode(errors="ignore")
    return path.with_name(start + ending)


def hidden_sibling(path: Path, suffix: str, *, spare: int = 0) -> Path:
    """Return `.<name><suffix>` in the folder of `path`, shortened to leave `spare` bytes free."""
    return shorten_name(path.with_name(f".{path.name}{suffix}"), spare=spare)


def _max_name_bytes(folder: Path) -> int:
    """Return the file system's limit on a name, also for a folder that is still to be made."""
    for ancestor in (folder, *folder.parents):
        with suppress(OSError):
            limit = os.pathconf(ancestor, "PC_NAME_MAX")
            return limit if 0 < limit < _MAX_NAME_BYTES else _MAX_NAME_BYTES
    return _MAX_NAME_BYTES


def sync(path: Path) -> None:
    """Force the contents of the file at `path`, or the entries of that folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically: a crash leaves either the old file or the new one."""
    temporary = hidden_sibling(path, f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Return the value in the JSON file at `path`."""
    return json.loads(path.read_text(encoding="utf-8"))


def read_json_or(path: Path, default: Any) -> Any:
    """Return the value in the JSON file at `path`, or `default` if that is absent or damaged."""
    try:
        return read_json(path)
    except (OSError, ValueError):
        return default


def hex_digest(path: Path, algorithm: str) -> str:
    """Return the digest of the file at `path`, by the `algorithm` of that name in hashlib."""
    # hashlib.file_digest would need Python 3.11. A system in FIPS mode refuses MD5 for security.
    digest = hashlib.new(algorithm, usedforsecurity=False)
    for chunk in _read_chunks(path):
        digest.update(chunk)
    return digest.hexdigest()


def sha256(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    return hex_digest(path, "sha256")


def crc32(path: Path) -> int:
    """Return the CRC-32 of the file at `path`."""
    checksum = 0
    for chunk in _read_chunks(path):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def size_and_mtime(path: Path) -> tuple[int, int] | None:
    """Return the size of `path` and its modification time in ns, or None if it is not there.

    The pair shows that a file has changed without reading it.
    """
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


def make_folder(folder: Path, key: str) -> None:
    """Create `folder`, or refuse the setting `key` that names it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(
            f"Cannot create {folder} ({error.strerror}). Set {key} to a folder you can write to."
        ) from error


def require_unused(folder: Path) -> None:
    """Refuse `folder` unless it is absent or empty."""
    if is_in_use(folder):
        raise Refused(f"{folder} is in use. Name a new or an empty folder.")


def free_name(path: Path) -> Path:
    """Return the first of `path~1`, `path~2`, ... that is not taken."""
    names = (shorten_name(path.with_name(f"{path.name}~{number}")) for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def is_in_use(folder: Path) -> bool:
    """Return whether `folder` is neither absent nor empty, ignoring what a killed writer left."""
    if not folder.is_dir():
        return os.path.lexists(folder)
    return any(not path.name.startswith(_SCRATCH_PREFIX) for path in folder.iterdir())


@contextmanager
def add_files_to(folder: Path, replaces: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files move to `folder` if the block succeeds and writes any.

    This is for folders in which users may keep files too. Of the files that are there, only those
    named in `replaces` are deleted, in that order. The new ones arrive in the opposite order, so
    the first name can mark a complete set. Each gets the mode that the umask gives.
    """
    # An existing folder may be a mount point, into which nothing can be renamed from outside.
    parent = folder if folder.is_dir() else folder.parent
    scratch = parent / f"{_SCRATCH_PREFIX}{uuid.uuid4().hex}"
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
    """Return a lock for making `path`, not yet acquired. It does not outlive its holder."""
    return Lock(hidden_sibling(path, ".lock", spare=_LEASE_BYTES))


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that is synced and renamed to `folder` if the block succeeds.

    The caller must be the only writer, and all that `folder` holds is lost. For a folder that a
    user names or looks into, see `add_files_to`.
    """
    with scratch_folder(folder) as partial:
        yield partial
        publish(partial, folder)


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty hidden folder beside `folder`, which is removed unless it is published."""
    partial = hidden_sibling(folder, ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def publish(partial: Path, folder: Path) -> None:
    """Sync `partial`, and rename it to `folder`.

    An existing `folder` is first renamed to `.<name>.replaced`, which is still there, intact, if
    the process dies between the two renames.
    """
    replaced = hidden_sibling(folder, ".replaced")
    for path in [*partial.iterdir(), partial]:
        sync(path)
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    partial.rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)
