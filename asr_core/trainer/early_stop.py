"""The record of a `break` from a recipe's loop, which keeps the run finished.

It is a file of its own, since the loop may have saved its last checkpoint before it breaks.
"""

from pathlib import Path

from asr_core.storage import files

FILE = "early_stop.json"


def record_break(exp_dir: Path, step: int) -> None:
    """Record that the loop of the run in `exp_dir` has been left after `step`."""
    files.write_json(exp_dir / FILE, {"step": step})


def read_break(exp_dir: Path) -> int | None:
    """Return the step after which the loop of the run in `exp_dir` has been left, if it has."""
    record = files.read_json_or(exp_dir / FILE, None)
    step = record.get("step") if isinstance(record, dict) else None
    return step if isinstance(step, int) else None


def forget_break(exp_dir: Path) -> None:
    """Delete the record in `exp_dir`, for a start that does not resume the run."""
    (exp_dir / FILE).unlink(missing_ok=True)
