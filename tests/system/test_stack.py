"""Calls go on when a cap leaves no memory at all, since Python 3.11 would crash after a failure."""

import os

import pytest

from tests.support import ENVIRONMENT, RECIPE, Run
from tests.warm import run_warm

DESCENT = f"""
import resource, sys
sys.path.append({str(RECIPE)!r})

def descend(depth):
    return depth and descend(depth - 1)

def task(*args, **options):
    lifted = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 20, lifted[1]))
    try:
        descend(700)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, lifted)
    print("Descended.", flush=True)
"""
LAUNCH = """
if __name__ == "__main__":
    from asr_core.launcher import launch
    from train import Config
    launch(task, Config)
"""
COMMAND = """
import pkgutil
from asr_core.cli.__main__ import main
pkgutil.resolve_name = lambda name: task
main()
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_ranks_calls_need_no_memory(tmp_path, corpus, ranks):
    (tmp_path / "deep.py").write_text(DESCENT + LAUNCH)
    run = Run(tmp_path, corpus, tmp_path / "deep.py").train(distributed__nproc=ranks)
    assert run.output.count("Descended.") == ranks


def test_a_commands_calls_need_no_memory(tmp_path):
    (tmp_path / "deep.py").write_text(DESCENT + COMMAND)
    arguments = (tmp_path / "deep.py", "inspect", tmp_path)
    ended = run_warm(*arguments, cwd=tmp_path, env=os.environ | ENVIRONMENT)
    assert ended.stdout == "Descended.\n"
