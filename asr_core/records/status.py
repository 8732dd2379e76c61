"""Who is using an `exp_dir`, and how its last start ended."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.storage import files
from asr_core.storage.locks import Lock, LockBusy

RUNNING = "running"  # A job that was killed outright leaves this status behind too.
_RUN_FILES = ("config.yaml", "status.json", "metrics.jsonl", "events.jsonl", "sets.json")
_RESERVED_BYTES = 4096  # one block of the disk
_LOCK_TIMEOUT_SECONDS = 3  # A job that has just been killed may take a moment to let go.


def _lock(exp_dir: Path) -> Lock:
    return Lock(exp_dir / ".lock")


def claim(exp_dir: Path) -> Lock:
    """Create `exp_dir` and return its lock, acquired. The lock does not outlive its holder.

    A folder in which another job trains, or which holds files of another program, is refused.
    """
    files.make_folder(exp_dir, "exp_dir")
    _refuse_foreign_folder(exp_dir)
    lock = _lock(exp_dir)
    try:
        lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    except LockBusy as error:
        raise Refused(
            f"Another job is training in {exp_dir}. Wait for it, stop it, or set another exp_dir."
        ) from error
    except OSError as error:
        raise Refused(f"Cannot lock {exp_dir}: {error}. Set another exp_dir.") from error
    return lock


def is_claimed(exp_dir: Path) -> bool:
    """Return whether a live job holds the lock on `exp_dir`."""
    try:
        return _lock(exp_dir).is_held()
    except (OSError, Refused):  # No job can be running in a read-only copy, say.
        return False


def read_status(exp_dir: Path) -> dict[str, Any]:
    """Return the contents of `status.json` in `exp_dir`, or {} if it is absent or damaged."""
    status = files.read_json_or(exp_dir / "status.json", {})
    return status if isinstance(status, dict) and {"status", "message"} <= set(status) else {}


def describe(exp_dir: Path) -> str:
    """Return the status of the run in `exp_dir` as one word.

    Only the lock tells a job that is "running" from one that was "killed" outright.
    """
    status = read_status(exp_dir).get("status", "unknown")
    return "killed" if status == RUNNING and not is_claimed(exp_dir) else str(status)


def write_status(exp_dir: Path, status: str, message: str, **details: Any) -> None:
    """Replace a run's `status.json`.

    The file is padded, so that on a full disk a later status can be written over it.

    Args:
        exp_dir: The run's folder, whose lock the caller holds.
        status: One of "running", "finished", "stopped", "refused" and "failed".
        message: The explanation. On a full disk it is shortened to fit.
        **details: Further keys of the file.
    """
    time = datetime.now().astimezone().isoformat(timespec="seconds")
    path = exp_dir / "status.json"
    record = {"status": status, "message": message, "time": time}
    try:
        files.write_text(path, _to_padded_json(record | details))
    except OSError:
        while message and len(_to_padded_json(record | details)) > _RESERVED_BYTES:
            message = message[: len(message) // 2]
            record["message"] = message
        with suppress(OSError), path.open("r+", encoding="utf-8") as file:
            file.write(_to_padded_json(record | details))
            file.truncate()


def write_status_if_free(exp_dir: Path, status: str, message: str, **details: Any) -> bool:
    """Call `write_status` from a process that does not hold the lock on `exp_dir`.

    This does nothing, and returns False, if a live job holds the lock or the folder cannot be used.
    """
    with suppress(OSError, LockBusy, Refused):
        exp_dir.mkdir(parents=True, exist_ok=True)
        _refuse_foreign_folder(exp_dir)
        with _lock(exp_dir).acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            write_status(exp_dir, status, message, **details)
            return True
    return False


def _refuse_foreign_folder(exp_dir: Path) -> None:
    is_a_run = read_status(exp_dir) or any(exp_dir.glob("checkpoints/step-*/state.json"))
    existing = [name for name in _RUN_FILES if (exp_dir / name).exists()]
    if existing and not is_a_run and not (exp_dir / ".lock").exists():
        raise Refused(
            f"{exp_dir} is no run's folder, and training there would overwrite its "
            f"{', '.join(existing)}. Set another exp_dir."
        )


def _to_padded_json(record: dict[str, Any]) -> str:
    return json.dumps(record, indent=2).ljust(_RESERVED_BYTES - 1) + "\n"
