"""Cached folders, with checksums that tell when one must be made again."""

import errno
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from asr_core.errors import Refused
from asr_core.storage import files

log = logging.getLogger(__name__)
CHECKSUMS = "checksums.json"
# A larger file is trusted without being read, as long as its size and its time are unchanged.
ALWAYS_READ_BYTES = 256 << 20
_Checksums = dict[str, list[int]]  # each file's size, modification time in ns, and CRC-32


class Unwritable(Refused):
    """The refusal for a cache entry that must be made in a read-only folder."""


def get_or_create(
    folder: Path,
    name: str,
    write: Callable[[Path], object],
    *,
    is_current: Callable[[Path], bool] = lambda path: True,
) -> Path:
    """Return the path of a cached file, and write it first if it is absent, damaged or outdated.

    If several processes ask at once, one writes while the others wait.

    Args:
        folder: The cache entry, which is replaced as a whole.
        name: The file's name in that folder.
        write: Writes the file at the path that it is given, and perhaps others beside it.
        is_current: Tells from the path of an intact file whether it still suits its inputs.
    """
    path = folder / name
    problem = verify(folder, name)
    if problem or not is_current(path):
        with write_lock(folder, problem or "its inputs have changed"):
            problem = verify(folder, name)
            if problem and folder.exists():
                warn_of_damage(folder, problem)
            if problem or not is_current(path):
                with files.atomic_folder(folder) as partial:
                    write(partial / name)
                    write_checksums(partial)
    return path


@contextmanager
def write_lock(folder: Path, why: str) -> Iterator[None]:
    """Hold the lock for making `folder`. Readers take none, so they need no right to write.

    If the cache is read-only, this raises `Unwritable`, whose message quotes the reason `why`.
    """
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with files.lock_beside(folder):
            yield
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EACCES) and not os.access(folder.parent, os.W_OK):
            raise Unwritable(
                f"{folder} must be made ({why}), but {folder.parent} cannot be written to: "
                f"{error.strerror}. Set data.prepared_dir to a folder that can, such as a copy."
            ) from error
        if error.errno in files.DISK_FULL_ERRNOS and error.filename is None:
            error.filename = str(folder)
        raise


def warn_of_damage(folder: Path, problem: str) -> None:
    """Log that `folder` is made again because of `problem`."""
    # Any rank may be the one to find the damage, and all but rank 0 show only errors.
    level = max(logging.WARNING, min(log.getEffectiveLevel(), logging.ERROR))
    log.log(level, f"{folder} is damaged ({problem}), and is made again.")


def write_checksums(folder: Path) -> None:
    """Record the size, time and checksum of each file in `folder` that is not hidden."""
    checksums: _Checksums = {}
    for path in sorted(folder.glob("[!.]*")):
        if path.name != CHECKSUMS:
            stat = path.stat()
            checksums[path.name] = [stat.st_size, stat.st_mtime_ns, files.crc32(path)]
    files.write_json(folder / CHECKSUMS, checksums)


def verify(folder: Path, name: str) -> str | None:
    """Return what is wrong with `folder`, or None if it is intact and has the file `name`."""
    if not folder.is_dir():
        return "it is not there"
    try:
        inode = folder.stat().st_ino
        (folder / CHECKSUMS).stat()
        problem, updated = _compare_checksums(folder, name)
    except OSError as error:
        what = Path(error.filename or folder).name
        return f"{what} is missing" if error.errno == errno.ENOENT else f"{what}: {error.strerror}"
    # The update only saves later starts some work. It must not go into a folder that has been
    # replaced meanwhile.
    with suppress(OSError):
        if updated and folder.stat().st_ino == inode:
            files.write_json(folder / CHECKSUMS, updated)
    return problem


def _compare_checksums(folder: Path, name: str) -> tuple[str | None, _Checksums | None]:
    """Return any problem, and updated checksums if a large file is intact but has a new time."""
    stored = files.read_json_or(folder / CHECKSUMS, None)
    if not _is_well_formed(stored) or name not in stored:
        return f"{CHECKSUMS} cannot be read", None
    updated = None
    for file_name, (size, mtime_ns, checksum) in stored.items():
        stat = (folder / file_name).stat()
        if stat.st_size != size:
            return f"{file_name} has {stat.st_size} bytes, not {size}", None
        if size <= ALWAYS_READ_BYTES or stat.st_mtime_ns != mtime_ns:
            if files.crc32(folder / file_name) != checksum:
                return f"{file_name} does not match its checksum", None
            if size > ALWAYS_READ_BYTES:
                updated = (updated or stored) | {file_name: [size, stat.st_mtime_ns, checksum]}
    return None, updated


def _is_well_formed(checksums: object) -> bool:
    return isinstance(checksums, dict) and all(
        name.isprintable() and isinstance(entry, list) and len(entry) == 3
        for name, entry in checksums.items()
    )
