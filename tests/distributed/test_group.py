"""Failures of NCCL's kind, staged on gloo."""

import time
from contextlib import closing

import pytest

from asr_core.distributed.config import DistributedConfig
from asr_core.distributed.group import Group
from asr_core.distributed.watchdog import Watchdog
from tests.distributed.support import Rank, places
from tests.support import Run, wait_until

NCCL = """NCCL error in: NCCLUtils.cpp:77, unhandled cuda error (run with NCCL_DEBUG=INFO)
ncclUnhandledCudaError: Call to CUDA function failed.
Last error:
{}
Exception raised from create at NCCLUtils.cpp:77 (most recent call first):
frame #0: c10::Error::Error"""
HANGS = {"at": "destroy_process_group", "do": "sleep", "seconds": 1000}
NO_RESTARTS = {"distributed__nproc": 2, "distributed__max_restarts": 0}
BUG = [{"at": "forward", "do": "bug", "rank": 1, "step": 2}]


def test_the_cause_of_a_failure_outlives_a_hang_in_leaving_the_group(tmp_path, corpus):
    run = Run(tmp_path, corpus, **NO_RESTARTS, distributed__timeout_seconds=4)
    output = Rank(run, {}, HANGS, faults=BUG).finish(expect=1, traceback=True)
    assert "Failed: Rank 1: RuntimeError: a bug in the model" in output
    assert run.status["message"] == "Rank 1: RuntimeError: a bug in the model"
    assert run.status["status"] == "failed" and len(run.metrics) == 1


def test_a_hang_in_leaving_the_group_holds_no_rank_that_has_no_launcher(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__timeout_seconds=4)
    ranks = [Rank(run, place, HANGS, faults=BUG) for place in places(2)]
    assert "a bug in the model" in ranks[1].finish(expect=1, traceback=True)
    ranks[0].finish(expect=1)
    assert run.status["message"] == "Rank 1: RuntimeError: a bug in the model"


def test_a_hang_in_leaving_the_group_lets_a_finished_job_exit_0(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__timeout_seconds=1, distributed__join_seconds=60)
    hangs = HANGS | {"rank": 1, "only_joins": True}
    # A forked process skips Python's teardown, so the rank that hangs is a cold one.
    for rank in [Rank(run, place, hangs, cold=place["RANK"] == 1) for place in places(2)]:
        rank.finish()


def test_the_cause_in_the_last_lines_of_an_nccl_error_is_kept(tmp_path, corpus):
    run = Run(tmp_path, corpus, **NO_RESTARTS)
    cause = "Cuda failure 'invalid argument'"
    error = {"at": "all_reduce", "call": 3, "do": "raise", "text": NCCL.format(cause)}
    output = Rank(run, {}, error).finish(expect=1)
    assert cause in output and cause in run.status["message"] and "frame #0" not in output
    assert error["text"] in (run.exp_dir / "train.log").read_text()


@pytest.mark.parametrize("call", [1, 3], ids=["connecting", "training"])
def test_an_allocation_that_fails_in_a_collective_ends_the_job_as_a_lack_of_memory(
    tmp_path, corpus, call
):
    run = Run(tmp_path, corpus, distributed__nproc=2)
    text = NCCL.format("Failed to CUDA calloc 10485760 bytes")
    error = {"at": "all_reduce", "call": call, "rank": 1, "do": "raise", "text": text}
    output = Rank(run, {}, error).finish(expect=75)
    assert "Rank 1 ran out of memory" in output and "lost contact" not in output
    assert run.status["status"] == "stopped" and "Rank 1 ran out of memory" in run.status["message"]


def test_slow_work_gets_ten_timeouts_and_no_more(tmp_path):
    group = Group(DistributedConfig(), "cpu")
    verdicts = []
    with group.with_long_timeout(), closing(Watchdog(tmp_path, group, 0.25, verdicts.append)):
        time.sleep(1.5)
        assert not verdicts
        wait_until(lambda: verdicts)
    assert verdicts[0].startswith("Rank 0 is frozen: it has shown no sign of life for 2.5 s")
