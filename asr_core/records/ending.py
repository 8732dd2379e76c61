"""Recording how a start of a run has ended."""

import logging
import traceback
from pathlib import Path
from typing import Any

from asr_core.distributed.loss import PeerLost
from asr_core.errors import Ended
from asr_core.records import status
from asr_core.records.journal import (
    Records,
    append_event,
    count_incidents,
    describe_incidents,
    last_recorded_step,
)

log = logging.getLogger(__name__)


def record_freeze(exp_dir: Path, message: str) -> None:
    """Mark the run in `exp_dir` as failed because of a hang, which `message` describes.

    The watchdog's thread calls this, on any rank, just before it ends the process.
    """
    if status.read_status(exp_dir).get("status", status.RUNNING) != status.RUNNING:
        return  # A rank has ended the run already, and the hang is only a consequence.
    status.write_status(exp_dir, "failed", message)
    append_event(exp_dir, last_recorded_step(exp_dir), event="frozen", message=message)


def record_error(
    records: Records, error: Exception, incidents: list[dict[str, Any]], rank: int, step: int | None
) -> None:
    """Write the events and the status of a start that has ended early.

    Args:
        records: This rank's records.
        error: What has ended the start. Anything but an `Ended` is logged with its traceback.
        incidents: The events of the unfinished update, each as arguments of `Records.event`.
        rank: This process's rank. Only rank 0 overwrites an ending that is recorded already.
        step: The last complete update, or None if the start has ended before it could train.
    """
    exp_dir = records.exp_dir
    has_started = step is not None
    step = step or 0
    if isinstance(error, Ended):
        outcome = error.status
        message = str(error)
    else:
        outcome = "failed"
        message = f"Rank {rank}: {type(error).__name__}: {error}"
        log.error("".join(traceback.format_exception(error)), extra={"on_screen": False})
    recorded = status.read_status(exp_dir)
    if recorded.get("status", status.RUNNING) != status.RUNNING:
        if rank != 0:
            return
        if isinstance(error, PeerLost):  # The lost rank has recorded the real cause.
            outcome = recorded["status"]
            message = recorded["message"]
    for incident in incidents:
        records.event(step + 1, **incident)
    if not isinstance(error, PeerLost):  # That has an event of its own, and a restart may follow.
        records.event(step, event=outcome, message=message)
    if rank == 0:
        if has_started and not isinstance(error, PeerLost):
            log.info(describe_incidents(exp_dir))
        log.info(f"{outcome.capitalize()}: {message}", extra={"on_screen": False})
    status.write_status(exp_dir, outcome, message, step=step, incidents=count_incidents(exp_dir))


def record_finish(exp_dir: Path, message: str, shortfall: str = "", **details: Any) -> None:
    """Log the closing summary of a finished run, and store it in `status.json`.

    Args:
        exp_dir: The run's folder.
        message: The summary.
        shortfall: A warning that names what the run was too short for, if anything.
        **details: Further keys of `status.json`.
    """
    log.info(f"{message}\n{describe_incidents(exp_dir)}")
    if shortfall:
        log.warning(shortfall)
        details["shortfall"] = shortfall
    status.write_status(exp_dir, "finished", message, **details, incidents=count_incidents(exp_dir))
