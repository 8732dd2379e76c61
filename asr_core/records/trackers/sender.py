"""The process that sends a run's records to one tracker, for as long as a start lasts.

Its standard input gets the start's outcome, when that has ended. On its standard output it writes a
byte whenever the tracker has taken some steps.
"""

import logging
import os
import select
import signal
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path

from asr_core.records.trackers.destination import without_credentials
from asr_core.records.trackers.feed import Feed
from asr_core.records.trackers.identity import Identity, read_identity
from asr_core.records.trackers.to_mlflow import MlflowRun
from asr_core.records.trackers.to_wandb import WandbRun
from asr_core.system import logs, processes

log = logging.getLogger("asr_core.trackers")
_POLL_SECONDS = 1.0
_MAX_RETRY_SECONDS = 30.0
_STEPS_AT_A_TIME = 40


def send_until_ended(tracker: str, identity: Identity, progress: int) -> bool:
    """Keep `tracker` up with the run of `identity`, and return whether it has got everything.

    `progress` is the file descriptor on which progress is shown.
    """
    run: MlflowRun | WandbRun | None = None
    outcome = None
    pause = _POLL_SECONDS
    is_failing = False
    while True:
        try:
            if run is None:
                run = MlflowRun(identity) if tracker == "mlflow" else WandbRun(identity)
                feed = Feed(Path(identity.exp_dir), run.last_step)
                log.info(f"{tracker}: sending the steps after {run.last_step} to {run.place}")
            steps = feed.read()
            while batch := list(islice(steps, _STEPS_AT_A_TIME)):
                run.send(batch)
                with suppress(BlockingIOError):  # Nobody reads it before the start has ended.
                    os.write(progress, b".")
            if outcome:
                run.end(outcome)
                return True
            is_failing = False
            pause = _POLL_SECONDS
        except Exception as error:  # Each tracker has errors of its own.
            if not is_failing:
                cause = " ".join(without_credentials(repr(error)).split())[:300]
                log.warning(f"{tracker} has failed, and gets its steps once it works: {cause}")
            if outcome:
                return False
            run = None
            is_failing = True
            pause = min(2 * pause, _MAX_RETRY_SECONDS)
        if select.select([sys.stdin], [], [], pause)[0]:
            outcome = sys.stdin.readline().strip() or "failed"


def main() -> None:
    """Run the sender of a tracker, for the run and the parent that the command line names."""
    tracker, exp_dir, parent = sys.argv[1:]
    processes.die_with_parent(int(parent))
    processes.lift_memory_cap()
    for number in processes.STOP_SIGNALS:  # A scheduler signals every process of the job.
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):  # If memory runs out, the kernel is to kill this, and not the training.
        Path("/proc/self/oom_score_adj").write_text("1000")
    identity = read_identity(Path(exp_dir))
    assert identity is not None
    progress = os.dup(sys.stdout.fileno())
    os.set_blocking(progress, False)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logs.log_to_screen(0)
    with logs.log_to_file(Path(exp_dir, "train.log")):
        sys.exit(0 if send_until_ended(tracker, identity, progress) else 1)


if __name__ == "__main__":
    main()
