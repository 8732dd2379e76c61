"""Real processes without the seconds of importing torch: they are forked from one that has it.

Such a process has its own pid, session, limits and signals, and runs a script as `python` would.
Its ranks are forked from it too. Tests of how a fresh interpreter starts ask for a cold one.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from multiprocessing import forkserver
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "asr_core.corpora",
        "asr_core.launcher.main",
        "asr_core.losses",
        "asr_core.trainer",
        "hydra._internal.hydra",
        "pytest",  # each new process imports the main module of this one
        "scipy.signal",
        "torch._dynamo",  # which torch's optimizers import
        "torch.distributed.run",
    ]
)


class Warm:
    """As much of `subprocess.Popen` as the tests use, for `python *arguments`."""

    def __init__(self, arguments, *, cwd, env, log):
        with mock.patch.dict(os.environ, env):  # libraries read their numbers of threads at import
            forkserver.ensure_running()
        self.args = list(map(str, arguments))
        self._process = _CONTEXT.Process(target=_run, args=(self.args, cwd, env, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def _run(arguments, cwd, env, log):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda method=None: get_context("fork")
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path[:0] = [os.path.dirname(sys.argv[0]), *filter(None, [env.get("PYTHONPATH")])]
        runpy.run_path(sys.argv[0], run_name="__main__")
