"""One supervised start of the job, and the checks of how it has ended."""

import json
import math
import os
import re
import signal
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from asr_core.errors import BY_STATUS, Stopped
from tests.campaign.breakpoints import Breakpoints, Moment
from tests.campaign.faults import Effect
from tests.campaign.job import TIMEOUT_SECONDS, CampaignJob

_HANG_SECONDS = 15 * TIMEOUT_SECONDS
_STATUS_BY_EXIT_CODE = {0: "finished"} | {
    kind.exit_code: status for status, kind in BY_STATUS.items()
}
_UNEXPECTED_OUTPUT = re.compile(r"Traceback \(most|Exception ignored|Logging error")


class Attempt:
    """A start of `job`, which gets SIGTERM `updates` after its fault has passed, unless None."""

    def __init__(self, job: CampaignJob, updates: int | None) -> None:
        self.effect: Effect | None = None
        self.lines: list[dict[str, Any]] = []
        self.calls: dict[str, list[int]] = {}
        self.code: int | None = None
        self._job = job
        self._updates_left = updates
        self.has_sent_stop = False
        self._undo_at = math.inf
        self._struck_training_at = math.inf  # when the fault struck, if the job was training then
        self._is_pending = False
        self._is_armed = False
        self._status_before = job.status

    def run(
        self,
        moment: Moment | None = None,
        inject: Callable[[int], Effect] | None = None,
        *,
        measures: bool = False,
    ) -> list[str]:
        """Start the job, supervise it to its end, and return the promises that it has broken.

        Args:
            moment: Where the job stops for its fault, if it is to have one.
            inject: Injects the fault, given the id of the waiting process.
            measures: Count the calls within each target, into `calls`.
        """
        job = self._job
        address = f"\0asr-campaign-{uuid.uuid4().hex}"
        job.breakpoints = Breakpoints(address, moment, measures=measures)
        self._is_armed = moment is not None
        with ExitStack() as stack:
            server = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            server.bind(address)
            server.listen()
            server.settimeout(0.02)
            process = job.start()
            last_message = time.monotonic()
            stack.callback(self._undo)
            stack.callback(job.kill)
            while (code := process.poll()) is None:
                if time.monotonic() > self._undo_at:
                    self._undo()
                if time.monotonic() > last_message + _HANG_SECONDS:
                    return [f"a hang: nothing for {_HANG_SECONDS} s"]
                with suppress(TimeoutError):
                    connection = stack.enter_context(server.accept()[0])
                    if not self._handle(json.loads(connection.recv(1 << 16) or "{}"), inject):
                        connection.close()
                    last_message = time.monotonic()
            self.code = code
            return self._judge(code, process.pid)

    def _handle(self, message: dict[str, Any], inject: Callable[[int], Effect] | None) -> bool:
        """Act on a message from the job. Return whether its sender is to be left waiting."""
        if "calls" in message:
            self.calls.setdefault(message["calls"][0], []).append(message["calls"][1])
        elif "update" in message:
            self._on_update(message["update"])
        elif self.effect:  # A rank that has been started again also meets the breakpoint again.
            if self.effect.strikes_again(message):
                os.kill(message["pid"], signal.SIGKILL)
        elif "breakpoint" in message and inject:
            self._struck_training_at = time.time() if self.lines else math.inf
            self.effect = inject(message["pid"])
            self._is_armed = False
            self._is_pending = True
            self._undo_at = time.monotonic() + self.effect.seconds
            return self.effect.keeps_waiting
        return False

    def _on_update(self, line: dict[str, Any]) -> None:
        self.lines.append(line)
        self._job.updates[line["step"]] = line
        if self.effect and self._is_pending:
            self.effect.updates -= 1
            if self.effect.updates <= 0:
                self._undo()
        elif self._updates_left is not None and not self._is_armed and not self._must_exit:
            self._updates_left -= 1
            if self._updates_left == 0 and self._job.process:
                os.kill(self._job.process.pid, signal.SIGTERM)
                self.has_sent_stop = True

    @property
    def _must_exit(self) -> bool:
        return bool(self.effect and self.effect.must_exit)

    def _undo(self) -> None:
        if self.effect and self._is_pending:
            self._is_pending = False
            self._undo_at = math.inf
            self.effect.undo()

    def _judge(self, code: int, session: int) -> list[str]:
        job = self._job
        findings = []
        allowed = {0} | (self.effect.exits if self.effect else set())
        if self.has_sent_stop:
            allowed.add(Stopped.exit_code)
        if code not in allowed:
            findings.append(f"exit status {code}: {job.status.get('message')}")
        if match := _UNEXPECTED_OUTPUT.search(job.last_output):
            findings.append(f"its output has '{match[0]}'")
        finding = self._check_status(code) if code >= 0 else None
        if finding:
            findings.append(finding)
        if code == 0 and self._must_exit and len(self.lines) > 8:
            findings.append("it has gone on as if nothing had happened")
        is_by_signal = code == Stopped.exit_code and "eceived SIG" in job.status.get("message", "")
        if is_by_signal and self.lines and not self._has_saved(self.lines[-1]["step"]):
            findings.append(f"a stop signal has lost step {self.lines[-1]['step']}")
        if self.effect and self.effect.costs_no_update:
            findings += self._check_recovery()
        orphans = _count_survivors(session)
        if orphans:
            findings.append(f"{orphans} processes have outlived the job")
        return findings

    def _check_recovery(self) -> list[str]:
        """Check that no update was made twice, by the job's reports and by its own account."""
        steps = [line["step"] for line in self.lines]
        findings = [f"it has made the steps {steps}"] if steps != sorted(steps) else []
        for event in self._job.events("recovered"):
            if event["time"] > self._struck_training_at and event["updates_lost"]:
                findings.append(f"a lost rank has cost {event['updates_lost']} updates")
        return findings

    def _check_status(self, code: int) -> str | None:
        status = self._job.status
        path = self._job.exp_dir / "status.json"
        if not path.exists() and not self._status_before and "No space" in self._job.last_output:
            return None  # The disk has never had space for one.
        if status.get("status") != _STATUS_BY_EXIT_CODE.get(code):
            return f"status.json says {status.get('status')} after exit status {code}"
        if status["message"].partition("\n")[0] not in self._job.last_output:
            return f"status.json is not of this start: {status['message']}"
        return None

    def _has_saved(self, step: int) -> bool:
        return any(path.name == f"step-{step:08d}" for path in self._job.checkpoints)


def _count_survivors(session: int) -> int:
    """Count the job's processes that remain some seconds after its first has ended."""

    def is_member(process: psutil.Process) -> bool:
        with suppress(psutil.Error, ProcessLookupError):
            return os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (count := sum(map(is_member, psutil.process_iter()))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return count
