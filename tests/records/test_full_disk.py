"""A real disk that fills up: a small tmpfs, where this user may mount one."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from asr_core.records import status
from asr_core.storage.disk import Appender
from tests.campaign.disk import can_mount, small_disk
from tests.support import RECIPE, Run, assert_identical, wait_until


@pytest.fixture
def disk(tmp_path):
    if not can_mount(tmp_path):
        pytest.skip("needs the right to mount a tmpfs")
    with small_disk(tmp_path / "disk"):
        yield tmp_path / "disk"


def fill(disk):
    with (disk / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(1 << 20))
    return disk / "filler"


def run_on(disk, corpus, **overrides):
    run = Run(disk.parent, corpus, exp_dir=disk / "exp", **overrides)
    run.exp_dir = disk / "exp"
    return run


def test_records_wait_for_room_and_lose_no_line(disk, corpus, unbroken):
    run = run_on(disk, corpus, train__log_every_steps=1)
    faults = [{"at": "forward", "do": "pause", "step": step} for step in (2, 8)]
    process = run.start(faults=faults)
    rank = psutil.Process(process.pid)
    wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
    (run.exp_dir / "metrics.jsonl").write_bytes(
        (run.exp_dir / "metrics.jsonl").read_bytes().rjust(4000)  # its block is nearly used up
    )
    filler = fill(disk)
    rank.resume()
    wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
    assert len(run.metrics) == 1
    filler.unlink()
    rank.resume()
    run.finish(process)
    assert "metrics.jsonl (No space left on device)" in run.output
    assert "step 7/8" in (run.exp_dir / "train.log").read_text()
    assert_identical(run, unbroken)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_cannot_save_says_so_and_so_does_a_start(disk, corpus, ranks):
    run = run_on(disk, corpus, distributed__nproc=ranks, checkpoint__every_steps=1)
    process = run.start(faults=[{"at": "forward", "do": "slow"}], train__max_steps=10_000)
    wait_until(lambda: run.steps)
    wait_until(lambda: fill(disk) and process.poll() is not None)  # a run also deletes files
    filler = fill(disk)
    run.finish(process, expect=1)
    assert run.status["status"] == "failed" and "Cannot save" in run.status["message"]
    run.train(expect=1)
    assert run.status["status"] == "failed" and "Cannot write" in run.status["message"]
    filler.unlink()
    assert run.train(train__max_steps=run.steps[-1] + 1).status["status"] == "finished"


def test_preparing_ends_in_one_sentence(disk, corpus):
    fill(disk)
    run = Run(disk.parent, corpus, data__prepared_dir=disk / "prepared")
    run.train(script=RECIPE / "prepare.py", expect=1)
    assert "No space left on device. Free some space" in run.output


def test_a_long_status_is_shortened_to_the_room_that_it_has(disk):
    status.write_status(disk, "running", "Running.")
    fill(disk)
    status.write_status(disk, "failed", "The cause. " + "é" * 10_000, step=3)
    known = status.read_status(disk)
    assert (known["status"], known["step"]) == ("failed", 3) and "The cause." in known["message"]


def test_output_that_cannot_be_written_leaves_the_exit_status_alone():
    program = (
        "from asr_core.system import logs; logs.log_to_screen(0); logs._ROOT.info('x'); exit(75)"
    )
    with open("/dev/full", "w") as full:
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
        assert subprocess.call([sys.executable, "-c", program], stderr=full, env=environment) == 75


def test_an_appender_warns_once_and_catches_up(tmp_path, caplog):
    appender = Appender(tmp_path / "later" / "file")
    appender.write(b"one ")
    appender.write(b"two")
    (tmp_path / "later").mkdir()
    appender.close()
    assert appender.path.read_bytes() == b"one two" and len(caplog.records) == 1
