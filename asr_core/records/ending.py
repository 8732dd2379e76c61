"""Recording how a start has ended."""

import logging
import traceback
from pathlib import Path
from typing import Any

from asr_core.distributed.group import PeerLost
from asr_core.errors import Ended
from asr_core.records import status
from asr_core.records.journal import (
    METRICS,
    Records,
    append_event,
    count_incidents,
    describe_incidents,
    read_records,
)

log = logging.getLogger(__name__)


def record_freeze(exp_dir: Path, message: str) -> None:
    """Called by the watchdog's thread, on any rank, just before it ends the process."""
    if status.read_status(exp_dir).get("status", status.RUNNING) != status.RUNNING:
        return  # a rank has ended the run already, and this is only what came of that
    status.write_status(exp_dir, "failed", message)
    step = max((line["step"] for line in read_records(exp_dir / METRICS)), default=0)
    append_event(exp_dir, step, event="frozen", message=message)


def record_error(
    records: Records, error: Exception, incidents: list[dict[str, Any]], rank: int, step: int | None
) -> None:
    """`step` is None if the start has ended before it could train."""
    exp_dir, has_started, step = records.exp_dir, step is not None, step or 0
    if isinstance(error, Ended):
        how, message = error.status, str(error)
    else:
        how, message = "failed", f"Rank {rank}: {type(error).__name__}: {error}"
        log.error("".join(traceback.format_exception(error)), extra={"on_screen": False})
    known = status.read_status(exp_dir)
    if known.get("status", status.RUNNING) != status.RUNNING:
        if rank:
            return
        if isinstance(error, PeerLost):  # the lost rank knew more
            how, message = known["status"], known["message"]
    for incident in incidents:
        records.event(step + 1, **incident)
    records.event(step, event=how, message=message)
    if not rank:
        if has_started:
            log.info(describe_incidents(exp_dir))
        log.info(f"{how.capitalize()}: {message}", extra={"on_screen": False})
    status.write_status(exp_dir, how, message, step=step, incidents=count_incidents(exp_dir))


def record_finish(exp_dir: Path, message: str, shortfall: str = "", **details: Any) -> None:
    """Log and store the closing summary. `shortfall` names what the run was too short for."""
    log.info(f"{message}\n{describe_incidents(exp_dir)}")
    if shortfall:
        log.warning(shortfall)
        details["shortfall"] = shortfall
    status.write_status(exp_dir, "finished", message, **details, incidents=count_incidents(exp_dir))
