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
import tempfile
import traceback
from functools import partial
from multiprocessing import forkserver, resource_tracker
from pathlib import Path
from unittest import mock

from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.rehearsal"])
_SEARCH_PATH = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")])
)
_script_folders = set()


class Warm:
    """As much of `subprocess.Popen` as the tests use, for `python *arguments`.

    A program that only `supervises` others, as torchrun does, forks each Python that it starts.
    """

    def __init__(self, arguments, *, cwd, env, log, supervises=False):
        # Libraries read their numbers of threads at import, and the rehearsal must be found.
        with mock.patch.dict(os.environ, env, PYTHONPATH=_SEARCH_PATH):
            forkserver.ensure_running()
        self.args = list(map(str, arguments))
        self._process = _CONTEXT.Process(target=_run, args=(self.args, cwd, env, log, supervises))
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


def run_warm(*arguments, cwd, env):
    """As `subprocess.run` of a supervising `python *arguments`, with both streams in `stdout`."""
    with tempfile.NamedTemporaryFile("r") as log:
        process = Warm(arguments, cwd=cwd, env=env, log=log.name, supervises=True)
        return subprocess.CompletedProcess(arguments, process.wait(), log.read())


class _ForkingPopen(subprocess.Popen):
    """The child has its streams, folder and session as usual, and then runs in place of `exec`."""

    def __init__(self, args, **options):
        if args[0] == sys.executable:
            arguments = [str(each) for each in args[1:] if each != "-u"]
            environment = dict(options.get("env") or os.environ)
            options["preexec_fn"] = partial(_become, arguments, environment)
        super().__init__(args, **options)


def _become(arguments, env):
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # which also lets the parent go on
    resource_tracker._resource_tracker._fd = None  # That was among them.
    code = 1
    try:
        for name, module in list(sys.modules.items()):  # the neighbours of the parent's script
            if os.path.dirname(getattr(module, "__file__", None) or "") in _script_folders:
                del sys.modules[name]
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        _python(arguments, env)
        code = 0
    except SystemExit as ending:
        code = ending.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


def _run(arguments, cwd, env, log, supervises):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    os.chdir(cwd)
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda how=None: get_context("fork" if how == "spawn" else how)
    if supervises:
        subprocess.Popen = subprocess_handler.Popen = _ForkingPopen
    _python(arguments, env)


def _python(arguments, env):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # so that TMPDIR is read again
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        _script_folders.add(os.path.dirname(sys.argv[0]))
        given = env.get("PYTHONPATH", "").split(os.pathsep)
        sys.path[:0] = [os.path.dirname(sys.argv[0]), *filter(None, given)]
        runpy.run_path(sys.argv[0], run_name="__main__")
