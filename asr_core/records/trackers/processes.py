"""Starting the sender of each tracker, and waiting a short while for it at the end."""

import importlib.util
import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.records import status
from asr_core.records.trackers.identity import read_identity, renew_identity
from asr_core.system.processes import stop_signal

log = logging.getLogger(__name__)
_PACKAGES = {"mlflow": "mlflow-skinny", "wandb": "wandb"}
_IDLE_SECONDS = 20.0  # So long a finished run waits for a tracker that takes nothing.
_STOP_SECONDS = 5.0  # So long any other start waits in all, since the next one makes up for it.


def require_installed(trackers: Sequence[str]) -> None:
    """Refuse any of the `trackers` whose package is missing."""
    for name in trackers:
        if importlib.util.find_spec(name) is None:
            raise Refused(
                f"train.trackers needs {name}. Run `pip install '.[{name}]'` in a checkout of "
                f"asr-core, or `pip install {_PACKAGES[name]}`. Or set 'train.trackers=[]'."
            )


class Senders:
    """The processes that send the records in `exp_dir`. None runs until `start` is called."""

    def __init__(self, exp_dir: Path) -> None:
        self._exp_dir = exp_dir
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, trackers: Sequence[str], settings: dict[str, Any], *, is_resume: bool) -> None:
        """Start a sender for each of the `trackers`, once the run's records have been opened.

        Args:
            trackers: Their names.
            settings: The run's settings, by dotted keys.
            is_resume: Whether the start goes on from the run's own checkpoint.
        """
        # A start without trackers may begin other curves, which an earlier id must not stand for.
        if not (trackers or read_identity(self._exp_dir)):
            return
        try:
            identity = renew_identity(self._exp_dir, settings, is_resume=is_resume)
            for name in trackers:
                arguments = [name, identity.exp_dir, str(os.getpid())]
                self._processes[name] = subprocess.Popen(
                    [sys.executable, "-m", "asr_core.records.trackers.sender", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                    start_new_session=True,
                )
        except OSError as error:
            log.warning(f"The trackers cannot be started, and the next start tries again: {error}")

    def close(self) -> None:
        """Let the senders send the rest, and the outcome that status.json has by now."""
        if not self._processes:
            return
        outcome = status.read_status(self._exp_dir).get("status", "failed")
        for process in self._processes.values():
            with suppress(OSError):
                assert process.stdin is not None
                process.stdin.write(f"{outcome}\n".encode())
        began = time.monotonic()
        for name, process in self._processes.items():
            with process:
                _wait_for(process, began, is_finished=outcome == "finished")
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            if process.returncode:
                log.warning(f"{name} may lack the last steps. The same command again sends them.")
        self._processes = {}


def _wait_for(process: subprocess.Popen[bytes], began: float, *, is_finished: bool) -> None:
    """Wait for a sender to end. That of a finished run gets as long as it makes progress."""
    assert process.stdout is not None
    last_progress = began
    while process.poll() is None:
        is_patient = is_finished and not stop_signal()
        deadline = last_progress + _IDLE_SECONDS if is_patient else began + _STOP_SECONDS
        if select.select([process.stdout], [], [], 0.05)[0] and process.stdout.read(1 << 16):
            last_progress = time.monotonic()
        elif time.monotonic() > deadline:
            return
