"""Locks where `flock` fails, as on Lustre mounted `noflock`. Only that one call is replaced."""

import errno
import fcntl
import logging
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from asr_core.errors import Refused
from asr_core.records import status
from asr_core.storage import files, locks
from tests.support import ROOT, wait_until

LEASE = 1.2
HOLDER = f"""
import errno, fcntl, pathlib, socket, sys, time
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, socket.gethostname = flock, lambda: "another-host"
from asr_core.storage import locks
locks.LEASE_SECONDS = {LEASE}
with locks.Lock(pathlib.Path(sys.argv[1])):
    print(flush=True)
    time.sleep(60)
"""


@pytest.fixture
def without_flock(monkeypatch, request):
    def flock(*_):
        number = getattr(request, "param", errno.ENOSYS)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE)
    monkeypatch.setattr(status, "_LOCK_TIMEOUT_SECONDS", 0.1)


@pytest.fixture
def holder(tmp_path, without_flock):
    """A job on another host that trains in `tmp_path`."""
    command = [sys.executable, "-c", HOLDER, tmp_path / ".lock"]
    # A stopped process gets SIGHUP if the shell that has started its group ends.
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        assert process.stdout.readline()
        status.write_status(tmp_path, status.RUNNING, "")
        yield process
        process.kill()


@pytest.mark.parametrize("without_flock", [errno.ENOSYS, errno.ENOLCK], indirect=True)
def test_a_lease_stands_in_for_flock_whichever_error_that_gives(tmp_path, without_flock):
    with status.claim(tmp_path):
        assert (tmp_path / ".lock.lease").exists() and status.is_claimed(tmp_path)
    assert not status.is_claimed(tmp_path)


def test_a_live_job_on_another_host_keeps_exp_dir_and_a_killed_one_does_not(tmp_path, holder):
    with pytest.raises(Refused, match="Another job is training"):
        status.claim(tmp_path)
    status.write_status_if_free(tmp_path, "refused", "")
    assert status.describe(tmp_path) == "running"
    holder.kill()
    holder.wait()
    wait_until(lambda: status.describe(tmp_path) == "killed", 10)
    status.claim(tmp_path).release()


def test_a_frozen_job_that_has_lost_its_lock_ends_when_it_wakes(tmp_path, holder):
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)
    with status.claim(tmp_path):
        holder.send_signal(signal.SIGCONT)
        assert holder.wait(30) == 75 and status.is_claimed(tmp_path)


@pytest.mark.parametrize("left", ["empty", "garbage", "copied", "flipped"])
def test_lock_files_that_were_left_or_copied_hold_nobody_up_for_long(
    tmp_path, without_flock, monkeypatch, left
):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)
    with files.lock_beside(tmp_path / "original"):
        copied = (tmp_path / ".original.lock.lease").read_bytes()
    flipped = copied.replace(b"0.3", b"7.6")
    assert flipped != copied
    content = {"empty": b"", "garbage": b"\xff{}", "copied": copied, "flipped": flipped}[left]
    for name in (".set.lock", ".set.lock.lease"):
        (tmp_path / name).write_bytes(content)
        os.utime(tmp_path / name, (2**32, 2**32))  # by a clock that is far ahead
    files.lock_beside(tmp_path / "set").acquire(timeout=0).release()


def test_a_filelock_without_leases_is_refused_with_the_remedy(tmp_path, without_flock, monkeypatch):
    monkeypatch.setattr(locks, "filelock", SimpleNamespace(__version__="3.12.0"))
    with pytest.raises(Refused, match=r"has no flock.*pip install"):
        status.claim(tmp_path)


def test_a_lock_that_is_waited_for_is_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(locks, "_FIRST_NOTICE_SECONDS", 0.1)
    caplog.set_level(logging.INFO)

    def wait():
        files.lock_beside(tmp_path / "set").acquire().release()

    with files.lock_beside(tmp_path / "set"):
        (waiting := threading.Thread(target=wait)).start()
        wait_until(lambda: f"Waiting for the lock {tmp_path}/.set.lock" in caplog.text, 10)
    waiting.join()
