import os
import subprocess
import sys

import psutil
import pytest
import torch

from asr_core.run.cpu_contention import adapt_affinity, choose_cores
from tests.support import wait_until


@pytest.mark.parametrize(
    ("loads", "own", "threads", "current", "expected"),
    [
        ([1.0, 0.9], 1.8, 2, {0, 1}, {0, 1}),  # alone on the machine
        ([1.0, 0.98], 0.7, 2, {0, 1}, {1}),  # beside two busy processes
        ([1.0, 1.0], 0.6, 2, {1}, {1}),
        ([0.0, 1.0], 0.4, 2, {1}, {0}),  # the others are on its core
        ([0.05, 1.0], 1.0, 2, {1}, {0, 1}),  # they have ended
        ([0.0, 0.0], 1.5, 2, {0, 1}, {0, 1}),  # a sandbox that keeps no statistics
        ([1.0, 1.0, 1.0, 1.0], 2.0, 2, {0, 1, 2, 3}, {0, 1, 2, 3}),  # one of two ranks
        ([1.0, 0.4, 1.0, 0.5], 0.9, 4, {0, 1, 2, 3}, {1, 3}),
    ],
)
def test_threads_take_the_cores_that_are_really_free(loads, own, threads, current, expected):
    assert choose_cores(dict(enumerate(loads)), own, threads, current) == expected


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_beside_busy_processes_they_share_a_core_and_compute_the_same():
    everything = os.sched_getaffinity(0)
    two = set(sorted(everything)[:2])
    os.sched_setaffinity(0, two)
    torch.set_num_threads(2)
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in two]
    try:
        values = torch.randn(1_000_000, generator=torch.Generator().manual_seed(0))
        on_two_cores = values.sum()
        thread_count = psutil.Process().num_threads()
        with adapt_affinity(torch.device("cpu")):
            wait_until(lambda: len(os.sched_getaffinity(0)) == 1, seconds=30)
            wait_until(lambda: psutil.Process().num_threads() >= thread_count + 4, seconds=30)
            assert values.sum().equal(on_two_cores)
        assert os.sched_getaffinity(0) == two
        wait_until(lambda: psutil.Process().num_threads() <= thread_count, seconds=30)
    finally:
        for process in busy:
            process.kill()
            process.wait()
        torch.set_num_threads(1)
        os.sched_setaffinity(0, everything)
