"""A stop signal before the run holds its exp_dir, where there is nothing to save."""

import pytest

from asr_core.records import status
from tests.support import RECIPE, Run

SCRIPT = """
import signal, sys, time
from asr_core.launcher import launch
sys.path.append({recipe!r})
from train import Config

class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGUSR1)

def wrapped():
    try:
        signal.raise_signal(signal.SIGUSR1)
    except Exception as error:
        raise ImportError("a library's own words") from error

def task(cfg):
    {action}
    time.sleep(100)

if __name__ == "__main__":
    launch(task, Config)
"""


@pytest.mark.parametrize(
    "action", ["signal.raise_signal(signal.SIGUSR1)", "wrapped()", "Finalised()"]
)
def test_it_replaces_the_last_starts_status_wherever_it_lands(tmp_path, corpus, action):
    run, script = Run(tmp_path, corpus), tmp_path / "early.py"
    script.write_text(SCRIPT.format(recipe=str(RECIPE), action=action))
    run.exp_dir.mkdir()
    status.write_status(run.exp_dir, "failed", "An earlier start has.")
    run.train(script=script, expect=75)
    assert (run.status["status"], run.status["message"]) == ("stopped", "Received SIGUSR1.")
