"""Stops before the run holds its exp_dir, where there is nothing to save."""

import pytest

from asr_core.records import status
from tests.support import RECIPE, Run

SCRIPT = """
import resource, signal, sys, threading, time
from asr_core.errors import Refused
from asr_core.launcher import launch
sys.path.append({recipe!r})
from train import Config

class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGUSR1)

def wrapped():
    try:
        signal.raise_signal(signal.SIGUSR1)
    except BaseException as error:
        raise ImportError("a library's own words") from error

def blamed_on_the_data():
    try:
        signal.raise_signal(signal.SIGUSR1)
    except BaseException:
        pass
    raise Refused("Cannot learn a tokenizer.")

def skipped_as_a_bad_file():
    try:
        signal.raise_signal(signal.SIGUSR1)
    except Exception:
        print("unreadable")

def thread_under_a_cap():
    threading.stack_size(1 << 30)
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, resource.RLIM_INFINITY))
    threading.Thread().start()

def task(cfg):
    {action}
    time.sleep(100)

if __name__ == "__main__":
    launch(task, Config)
"""
SWALLOWING = """
import contextlib, signal
from asr_core.launcher import ranks, settings

def signalled(*args, function={name}):
    with contextlib.suppress(BaseException):
        signal.raise_signal(signal.SIGUSR1)
    return function(*args)

{name} = signalled
"""


@pytest.mark.parametrize(
    ("action", "said"),
    [
        ("signal.raise_signal(signal.SIGUSR1)", "Received SIGUSR1."),
        ("wrapped()", "Received SIGUSR1."),
        ("blamed_on_the_data()", "Received SIGUSR1."),
        ("skipped_as_a_bad_file()", "Received SIGUSR1."),
        ("Finalised()", "Received SIGUSR1."),
        (
            "thread_under_a_cap()",
            "Rank 0 ran out of memory outside a batch (can't start new thread).",
        ),
    ],
)
def test_it_replaces_the_last_starts_status_wherever_it_lands(tmp_path, corpus, action, said):
    run = Run(tmp_path, corpus)
    script = tmp_path / "early.py"
    script.write_text(SCRIPT.format(recipe=str(RECIPE), action=action))
    run.exp_dir.mkdir()
    status.write_status(run.exp_dir, "failed", "An earlier start has.")
    run.train(script=script, expect=75)
    assert (run.status["status"], run.status["message"]) == ("stopped", said)


@pytest.mark.parametrize("before", ["settings.to_config", "ranks.resource_tracker.ensure_running"])
def test_a_signal_is_not_lost_on_the_way_to_the_ranks(tmp_path, corpus, before):
    run = Run(tmp_path, corpus)
    script = tmp_path / "early.py"
    swallowing = SWALLOWING.format(name=before)
    script.write_text(swallowing + SCRIPT.format(recipe=str(RECIPE), action="pass"))
    run.train(script=script, distributed__nproc=2, expect=75)
    assert run.status["status"] == "stopped"
