"""Folders that are made once and kept, with checksums that tell when one must be made again."""

import errno
import logging
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from asr_core.errors import Refused
from asr_core.storage import files

log = logging.getLogger(__name__)
CHECKSUMS = "checksums.json"
ALWAYS_READ_BYTES = 256 << 20  # a larger file is trusted while it has its size and its time


class Unwritable(Refused):
    """Something must be made in a folder that can only be read."""


def get_or_create(
    folder: Path,
    name: str,
    write: Callable[[Path], object],
    *,
    is_current: Callable[[Path], bool] = lambda path: True,
) -> Path:
    """Return the file `name` in `folder`.

    If it is absent, damaged or not `is_current`, one of those that ask writes it.
    """
    path = folder / name
    problem = verify(folder, name)
    if problem or not is_current(path):
        with writing(folder, problem or "its inputs have changed"):
            problem = verify(folder, name)
            if problem and folder.exists():
                warn_of_damage(folder, problem)
            if problem or not is_current(path):
                with files.whole_folder(folder) as partial:
                    write(partial / name)
                    write_checksums(partial)
    return path


@contextmanager
def writing(folder: Path, why: str) -> Iterator[None]:
    """Hold the lock for making `folder`. Readers take none, so they need no right to write."""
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
        if error.errno in files.NO_ROOM and error.filename is None:
            error.filename = str(folder)
        raise


def warn_of_damage(folder: Path, problem: str) -> None:
    # Any rank may be the one to find it, and those after the first show errors alone.
    level = max(logging.WARNING, min(log.getEffectiveLevel(), logging.ERROR))
    log.log(level, f"{folder} is damaged ({problem}), and is made again.")


def write_checksums(folder: Path) -> None:
    files.write_json(folder / CHECKSUMS, _describe_all(folder))


def verify(folder: Path, name: str) -> str | None:
    """What keeps `folder` and its file `name` from being used, if anything."""
    if not folder.is_dir():
        return "it is not there"
    try:
        identity = folder.stat().st_ino
        (folder / CHECKSUMS).stat()
        problem, news = _compare(folder, name)
    except OSError as error:
        what = Path(error.filename or folder).name
        return f"{what} is missing" if error.errno == errno.ENOENT else f"{what}: {error.strerror}"
    with suppress(OSError):  # it only saves later starts some work
        if news and folder.stat().st_ino == identity:  # else it has been replaced meanwhile
            files.write_json(folder / CHECKSUMS, news)
    return problem


def _compare(folder: Path, name: str) -> tuple[str | None, dict[str, list[int]] | None]:
    """The problem; and new checksums, if a large file is whole but has another time."""
    known = files.read_json_or(folder / CHECKSUMS, None)
    is_sound = isinstance(known, dict) and name in known
    if not is_sound or not all(
        key.isprintable() and isinstance(x, list) and len(x) == 3 for key, x in known.items()
    ):
        return f"{CHECKSUMS} cannot be read", None
    news = None
    for each, (size, time, checksum) in known.items():
        found = (folder / each).stat()
        if found.st_size != size:
            return f"{each} has {found.st_size} bytes, not {size}", None
        if size <= ALWAYS_READ_BYTES or found.st_mtime_ns != time:
            if _checksum(folder / each) != checksum:
                return f"{each} does not match its checksum", None
            if size > ALWAYS_READ_BYTES:
                news = (news or known) | {each: [size, found.st_mtime_ns, checksum]}
    return None, news


def _describe_all(folder: Path) -> dict[str, list[int]]:
    paths = sorted(path for path in folder.glob("[!.]*") if path.name != CHECKSUMS)
    return {x.name: [x.stat().st_size, x.stat().st_mtime_ns, _checksum(x)] for x in paths}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 18):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
