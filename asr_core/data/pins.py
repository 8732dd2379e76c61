"""Which sets a run has begun with, and what it takes to make the same ones again."""

import json
import logging
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from asr_core import files
from asr_core.stored.format import Checkpoint

log = logging.getLogger(__name__)
RECORD = "sets.json"  # in exp_dir


@dataclass(frozen=True)
class Pin:
    """A set as its audio made it, before any transcript was found too long."""

    fingerprint: str
    listed: int  # its utterances, with those that were filtered or unreadable
    unreadable: dict[str, str]  # the reason, by id
    folder: str  # its name in prepared_dir
    key: str | None = None  # today's key of its inputs, which an older folder's name lacks
    version: int = 1  # of the set, which says how its audio is read


@dataclass(frozen=True)
class Begun:
    """What is known of the data of a run that goes on."""

    fingerprint: str  # of the set that the checkpoint's position is in
    pins: dict[str, Pin]  # "train" and "dev"; empty for a run from before 0.5
    settings: Mapping[str, Any] = field(default_factory=dict)  # its `data.*`, part of older keys
    keeps_train: bool = True
    keeps_dev: bool = True

    def version(self, name: str) -> int:
        """That of the "train" or "dev" set; a guess, if the run has no record of it."""
        pin = self.pins.get(name)
        return pin.version if pin else 1

    @classmethod
    def of(cls, checkpoint: Checkpoint, exp_dir: Path, resets: Collection[str] = ()) -> "Begun":
        fingerprint = checkpoint.state["plan"]["fingerprint"]
        homes = dict.fromkeys(x.resolve() for x in (exp_dir, checkpoint.folder.parent.parent))
        pins = next(filter(None, (read_pins(home, fingerprint) for home in homes)), {})
        return cls(
            fingerprint,
            pins,
            checkpoint.config.get("data", {}),
            keeps_train="reset_dataloader" not in resets,
            keeps_dev="reset_meters" not in resets,
        )


_begun: ContextVar[Begun | None] = ContextVar("begun", default=None)


@contextmanager
def keeping(run: Begun | None) -> Iterator[None]:
    """Within this, a recipe's preparation gives the sets of `run`, if they are of its manifests.

    It is no argument, since the call passes through recipes that users have copied.
    """
    token = _begun.set(run)
    try:
        yield
    finally:
        _begun.reset(token)


def begun() -> Begun | None:
    return _begun.get()


def read_pins(exp_dir: Path, fingerprint: str) -> dict[str, Pin]:
    if (record := _read(exp_dir)) is None:
        log.warning(f"{exp_dir / RECORD} is damaged. The sets are sought by the checkpoint alone.")
    return {name: Pin(**pin) for name, pin in (record or {}).get(fingerprint, {}).items()}


def write_pins(exp_dir: Path, fingerprint: str, pins: dict[str, Pin]) -> None:
    """Those of earlier sets stay, for the checkpoints from before a reset."""
    before = _read(exp_dir)
    record = (before or {}) | {fingerprint: {name: asdict(pin) for name, pin in pins.items()}}
    if pins and record != before:
        try:
            files.write_json(exp_dir / RECORD, {"sets": record, "checksum": _checksum(record)})
        except OSError as error:
            log.warning(f"Cannot write {exp_dir / RECORD}: {error.strerror}. The next start will.")


def _read(exp_dir: Path) -> dict[str, Any] | None:
    """None if it is damaged."""
    if not (exp_dir / RECORD).exists():
        return {}
    match files.read_json_or(exp_dir / RECORD, None):
        case {"sets": dict(record), "checksum": checksum} if checksum == _checksum(record):
            return record
    return None


def _checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())
