"""Who is using an `exp_dir`, and how its last start ended."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.storage import files
from asr_core.storage.locks import Busy, Lock

RUNNING = "running"  # also what a job that was killed outright leaves behind
_REWRITTEN = ("config.yaml", "status.json", "metrics.jsonl", "events.jsonl", "sets.json")
_RESERVED_BYTES = 4096  # one block of the disk
_DYING_SECONDS = 3  # a job that has just been killed may take a moment to let go


def _lock(exp_dir: Path) -> Lock:
    return Lock(exp_dir / ".lock")


def claim(exp_dir: Path) -> Lock:
    """Take the lock on `exp_dir`. It does not outlive its holder."""
    files.make_folder(exp_dir, "exp_dir")
    _refuse_another_programs_folder(exp_dir)
    lock = _lock(exp_dir)
    try:
        lock.acquire(timeout=_DYING_SECONDS)
    except Busy as error:
        raise Refused(
            f"Another job is training in {exp_dir}. Wait for it, stop it, or set another exp_dir."
        ) from error
    except OSError as error:
        raise Refused(f"Cannot lock {exp_dir}: {error}. Set another exp_dir.") from error
    return lock


def is_claimed(exp_dir: Path) -> bool:
    try:
        return _lock(exp_dir).is_held()
    except (OSError, Refused):  # a read-only copy, say, in which no job can be
        return False


def read_status(exp_dir: Path) -> dict[str, Any]:
    """Empty if there is none, or a damaged one."""
    status = files.read_json_or(exp_dir / "status.json", {})
    return status if isinstance(status, dict) and {"status", "message"} <= set(status) else {}


def describe(exp_dir: Path) -> str:
    """In a word. Only the lock tells a running job from one that was killed outright."""
    status = read_status(exp_dir).get("status", "unknown")
    return "killed" if status == RUNNING and not is_claimed(exp_dir) else str(status)


def write_status(exp_dir: Path, status: str, message: str, **details: Any) -> None:
    """The file is padded, so that on a full disk a later status can be written over it."""
    time = datetime.now().astimezone().isoformat(timespec="seconds")
    path, record = exp_dir / "status.json", {"status": status, "message": message, "time": time}
    try:
        files.write_text(path, _padded(record | details))
    except OSError:
        while message and len(_padded(record | details)) > _RESERVED_BYTES:
            record["message"] = message = message[: len(message) // 2]
        with suppress(OSError), path.open("r+", encoding="utf-8") as file:
            file.write(_padded(record | details))
            file.truncate()


def write_status_if_free(exp_dir: Path, status: str, message: str) -> None:
    """For a process without the lock, which must not overwrite a live job's status."""
    with suppress(OSError, Busy, Refused):
        exp_dir.mkdir(parents=True, exist_ok=True)
        _refuse_another_programs_folder(exp_dir)
        with _lock(exp_dir).acquire(timeout=_DYING_SECONDS):
            write_status(exp_dir, status, message)


def _refuse_another_programs_folder(exp_dir: Path) -> None:
    is_a_run = read_status(exp_dir) or any(exp_dir.glob("checkpoints/step-*/state.json"))
    taken = [name for name in _REWRITTEN if (exp_dir / name).exists()]
    if taken and not is_a_run and not (exp_dir / ".lock").exists():
        raise Refused(
            f"{exp_dir} is no run's folder, and training there would overwrite its "
            f"{', '.join(taken)}. Set another exp_dir."
        )


def _padded(record: dict[str, Any]) -> str:
    return json.dumps(record, indent=2).ljust(_RESERVED_BYTES - 1) + "\n"
