"""A sweep's job under a launcher such as joblib or submitit, which calls it in another process.

That process has neither the recipe's modules nor its `__main__`, and is kept for later jobs. So
it only runs the recipe's script again, for this one job, and passes signals on to it. Each job
then has a fresh GPU context and memory cap, and one that crashes takes no other with it.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from asr_core.errors import Ended, Failed, Stopped
from asr_core.system import processes

_JOB_FOLDER_VARIABLE = "ASR_SWEEP_JOB"
_REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # submitit's, near the time limit
_REQUEUE_WAIT_SECONDS = 900
_stops: list[Stopped] = []  # A stop ends the sweep, so this process starts no job after one.


def _current_arguments() -> list[str]:
    """Return the arguments with which Python would run this program again."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    program = ["-m", spec.name] if spec else [os.path.abspath(sys.argv[0])]
    return [*program, *sys.argv[1:]]


@dataclass(frozen=True)
class SweepCommand:
    """The command that has started the sweep, with its working directory, host and pid."""

    arguments: list[str] = field(default_factory=_current_arguments)
    folder: str = field(default_factory=os.getcwd)
    process: tuple[str, int] = field(default_factory=lambda: (socket.gethostname(), os.getpid()))

    def run_job(self, request: object) -> Any:
        """Run the command again to `serve` the `request`. Return its result or raise its ending."""
        if _stops:
            raise _stops[0]
        if self.process == (socket.gethostname(), os.getppid()):  # joblib would leave orphans.
            processes.die_with_parent(self.process[1])
        with tempfile.TemporaryDirectory(prefix="asr-job-") as folder, ExitStack() as handlers:
            Path(folder, "request").write_bytes(pickle.dumps(request))
            signals: list[signal.Signals] = []
            code = self._run_script(folder, signals, handlers)
            reply = Path(folder, "reply")
            if reply.exists():
                result = pickle.loads(reply.read_bytes())
            elif signals:
                result = Stopped(f"Received {signals[0].name}.")
            else:
                result = Failed(f"Its process {processes.describe_exit(code)}.")
            if isinstance(result, Stopped):
                _wait_for_submitit(signals)
        if isinstance(result, Stopped):
            _stops.append(result)
            # submitit's handler requeues the job, which must wait until the job has saved.
            for number in set(signals) & set(_REQUEUE_SIGNALS):
                requeue = signal.getsignal(number)
                if callable(requeue):
                    requeue(number, None)
        if isinstance(result, Ended):
            raise result
        return result

    def _run_script(self, folder: str, signals: list[signal.Signals], handlers: ExitStack) -> int:
        """Return the exit status of the script.

        Until `handlers` is closed, each signal stops the script, and is added to `signals`.
        """
        command = [sys.executable, *self.arguments]
        environment = os.environ | {_JOB_FOLDER_VARIABLE: folder}
        job = subprocess.Popen(command, cwd=self.folder, env=environment)

        def forward(number: int, frame: object) -> None:
            signals.append(signal.Signals(number))
            job.terminate()

        for number in {*processes.STOP_SIGNALS, *_REQUEUE_SIGNALS}:
            previous = signal.signal(number, forward)
            handlers.callback(signal.signal, number, previous)
        return job.wait()


def _wait_for_submitit(signals: list[signal.Signals]) -> None:
    """Wait for the signal at which submitit requeues, if `signals` has only SIGTERM so far.

    SLURM sends SIGTERM for a pre-emption and for scancel alike. After the first it sends submitit's
    signal, or requeues the job itself if that is still running. After the second it kills the job.
    """
    if "SUBMITIT_EXECUTOR" in os.environ:
        deadline = time.monotonic() + _REQUEUE_WAIT_SECONDS
        while set(signals) == {signal.SIGTERM} and time.monotonic() < deadline:
            time.sleep(0.1)


def serve(run: Callable[[Any], Any]) -> bool:
    """Call `run` on a job's request if this process was started for one.

    Returns whether it was. The result or the ending goes back to `SweepCommand.run_job`.
    """
    folder = os.environ.pop(_JOB_FOLDER_VARIABLE, None)
    if folder is None:
        return False
    processes.die_with_parent(os.getppid())
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # SLURM may send it to all of a job's processes.
    try:
        with processes.ending_as_stop():
            result = run(pickle.loads(Path(folder, "request").read_bytes()))
    except Ended as ending:
        result = ending.as_plain()
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    Path(folder, "reply").write_bytes(pickle.dumps(result))
    return True


def stop_jobs() -> None:
    """Let the sweep's jobs on this machine save, since joblib kills them when the sweep ends."""
    jobs = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if _JOB_FOLDER_VARIABLE in child.environ():
                child.terminate()
                jobs.append(child)
    psutil.wait_procs(jobs)
