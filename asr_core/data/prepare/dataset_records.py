"""Which sets a run has begun with, and what it takes to make the same ones again."""

import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from asr_core.storage import files

log = logging.getLogger(__name__)
RECORD = "sets.json"  # in exp_dir


@dataclass(frozen=True)
class DatasetRecord:
    """A set as its audio made it, before any transcript was found too long."""

    fingerprint: str
    listed: int  # its utterances, with those that were filtered or unreadable
    unreadable: dict[str, str]  # the reason, by id
    is_decoded: bool = True  # else its audio was never checked, and may always have been damaged


@dataclass(frozen=True)
class InitialDatasets:
    """What is known of the data of a run that goes on."""

    fingerprint: str  # of the set that the checkpoint's position is in
    pins: dict[str, DatasetRecord]  # "train" and "dev"; empty if the run's record is lost
    keeps_train: bool = True
    keeps_dev: bool = True


_begun: ContextVar[InitialDatasets | None] = ContextVar("begun", default=None)


@contextmanager
def using_initial_datasets(run: InitialDatasets | None) -> Iterator[None]:
    """Within this, a recipe's preparation gives the sets of `run`, if they are of its manifests.

    It is no argument, since the call passes through recipes that users have copied.
    """
    token = _begun.set(run)
    try:
        yield
    finally:
        _begun.reset(token)


def initial_datasets() -> InitialDatasets | None:
    return _begun.get()


def read_records(exp_dir: Path, fingerprint: str) -> dict[str, DatasetRecord]:
    if (record := read_record(exp_dir)) is None:
        log.warning(f"{exp_dir / RECORD} is damaged. The sets are sought by the checkpoint alone.")
    stored = (record or {}).get(_key(fingerprint), {})
    return {name: DatasetRecord(**pin) for name, pin in stored.items()}


def write_records(exp_dir: Path, fingerprint: str, pins: dict[str, DatasetRecord]) -> None:
    """Those of earlier sets stay, for the checkpoints from before a reset."""
    before = read_record(exp_dir)
    stored = {name: asdict(pin) for name, pin in pins.items()}
    record = (before or {}) | {_key(fingerprint): stored}
    if pins and record != before:
        try:
            files.write_json(exp_dir / RECORD, {"sets": record, "checksum": _checksum(record)})
        except OSError as error:
            log.warning(f"Cannot write {exp_dir / RECORD}: {error.strerror}. The next start will.")


def read_record(exp_dir: Path) -> dict[str, Any] | None:
    """None if it is damaged."""
    if not (exp_dir / RECORD).exists():
        return {}
    match files.read_json_or(exp_dir / RECORD, None):
        case {"sets": dict(record), "checksum": checksum} if checksum == _checksum(record):
            return record
    return None


def _key(fingerprint: str) -> str:
    return f"plan {fingerprint}"


def _checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())
