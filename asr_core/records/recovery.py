"""The events between the loss of a rank and the next start, and what that loss has cost."""

import logging
import time
from pathlib import Path
from typing import Any

from asr_core.records.journal import (
    EVENTS,
    Records,
    append_event,
    last_recorded_step,
    read_records,
)

log = logging.getLogger(__name__)
RANK_LOST = "rank_lost"
RESCUE = "rescue"
RESCUE_FAILED = "rescue_failed"
RESTART = "restart"
_RECOVERED = "recovered"


def announce(exp_dir: Path, step: int, event: str, message: str, **details: Any) -> None:
    """Log and record an `event` of the run in `exp_dir`, from any process.

    Args:
        exp_dir: The run's folder.
        step: The last update that is known to have been made.
        event: One of the names in this module.
        message: Its description.
        **details: Further keys of its line. `RESCUE` has the metrics of its step as `update`.
    """
    log.error(f"step {step}: {message}")  # Ranks other than 0 show nothing below an error.
    append_event(exp_dir, step, event=event, message=message, **details)


def record_recovery(records: Records, step: int, ranks: int) -> None:
    """Record what a loss has cost, if there has been one since the run last went on.

    Rank 0 calls this when a start is ready to train from `step`, with so many `ranks`.
    """
    events: list[dict[str, Any]] = []
    for event in read_records(records.exp_dir / EVENTS):
        if event.get("event") == _RECOVERED:
            events = []
        elif event.get("event") in (RANK_LOST, RESCUE, RESTART):
            events.append(event)
    if not events:
        return
    # Rank 0 may have died after the others had made an update, and before it could record that.
    updates = [each["update"] for each in events if each["step"] == step and each.get("update")]
    if updates and last_recorded_step(records.exp_dir) < step:
        records.update(updates[-1])
    lost = max(0, max(each["step"] for each in events) - step)
    seconds = round(time.time() - events[0]["time"], 1)
    cost = {0: "No update is", 1: "One update is"}.get(lost, f"{lost} updates are")
    message = (
        f"Going on from step {step} with {ranks} {'rank' if ranks == 1 else 'ranks'}, "
        f"{seconds:.0f} s after the loss. {cost} made again."
    )
    details = {"updates_lost": lost, "seconds": seconds, "ranks": ranks}
    records.event(step, event=_RECOVERED, message=message, **details)
