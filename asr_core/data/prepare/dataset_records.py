"""Which sets a run has begun with, and what it takes to make the same ones again."""

import json
import logging
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from asr_core.data.prepare.cut_maker import Fallback
from asr_core.storage import files

log = logging.getLogger(__name__)
FILE_NAME = "sets.json"  # in exp_dir
FindFallback = Callable[[str, Collection[str]], Fallback | None]


@dataclass(frozen=True)
class DatasetRecord:
    """The identity of a prepared set that a run started with, before the transcript-length filter.

    Args:
        fingerprint: The digest of its ids, durations and texts.
        listed: The number of its utterances, with those that were filtered or unreadable.
        unreadable: Why each unreadable one was so, by id.
        is_decoded: False if its audio was never checked, and so may always have been damaged.
    """

    fingerprint: str
    listed: int
    unreadable: dict[str, str]
    is_decoded: bool = True


@dataclass(frozen=True)
class InitialDatasets:
    """The sets that a run started with, as far as it knows them when it resumes.

    Args:
        fingerprint: That of the set which the checkpoint's position is in.
        records: The records of "train" and "dev". It is empty if the run's file of them is lost.
        keeps_train: False if the run is to take today's training set instead.
        keeps_dev: Likewise for the dev set.
        find_fallback: Is given a set's name and the ids whose audio has gone, and may return a
            source of their cuts. Only a run whose sets are being upgraded has it.
    """

    fingerprint: str
    records: dict[str, DatasetRecord]
    keeps_train: bool = True
    keeps_dev: bool = True
    find_fallback: FindFallback | None = field(default=None, compare=False)


_initial_datasets: ContextVar[InitialDatasets | None] = ContextVar("initial_datasets", default=None)


@contextmanager
def using_initial_datasets(initial: InitialDatasets | None) -> Iterator[None]:
    """Make a recipe's preparation give the `initial` sets, if they are of its manifests.

    They are not passed as an argument, since the call goes through recipes that users have copied.
    """
    token = _initial_datasets.set(initial)
    try:
        yield
    finally:
        _initial_datasets.reset(token)


def get_initial_datasets() -> InitialDatasets | None:
    """Return what the enclosing `using_initial_datasets` was given, or None outside one."""
    return _initial_datasets.get()


def read_records(exp_dir: Path, fingerprint: str) -> dict[str, DatasetRecord]:
    """Return the records in `exp_dir` for the plan of `fingerprint`. Damage gives none."""
    contents = read_file(exp_dir)
    if contents is None:
        path = exp_dir / FILE_NAME
        log.warning(f"{path} is damaged. The sets are sought by the checkpoint alone.")
        return {}
    stored = contents.get(_make_key(fingerprint), {})
    return {name: DatasetRecord(**fields) for name, fields in stored.items()}


def write_records(exp_dir: Path, fingerprint: str, records: dict[str, DatasetRecord]) -> None:
    """Store in `exp_dir` the `records` for the plan of `fingerprint`.

    Those of earlier plans stay, for the checkpoints from before a reset.
    """
    old = read_file(exp_dir)
    stored = {name: asdict(record) for name, record in records.items()}
    new = (old or {}) | {_make_key(fingerprint): stored}
    if records and new != old:
        path = exp_dir / FILE_NAME
        try:
            files.write_json(path, {"sets": new, "checksum": _checksum(new)})
        except OSError as error:
            log.warning(f"Cannot write {path}: {error.strerror}. The next start will.")


def read_file(exp_dir: Path) -> dict[str, Any] | None:
    """Return all records in `exp_dir` as they are stored, or None if their file is damaged."""
    if not (exp_dir / FILE_NAME).exists():
        return {}
    match files.read_json_or(exp_dir / FILE_NAME, None):
        case {"sets": dict(contents), "checksum": checksum} if checksum == _checksum(contents):
            return contents
    return None


def _make_key(fingerprint: str) -> str:
    return f"plan {fingerprint}"


def _checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents).encode())
