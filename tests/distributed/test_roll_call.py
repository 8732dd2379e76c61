import signal
import socket

import pytest

from tests.distributed.support import Rank, places
from tests.support import Run, wait_until

NO_RESTARTS = {"distributed__max_restarts": 0}


@pytest.mark.parametrize("at", ["connect", "init_process_group", "all_reduce", "_share_cores"])
def test_a_rank_that_freezes_while_the_ranks_connect_is_named(tmp_path, corpus, at):
    run = Run(tmp_path, corpus, distributed__timeout_seconds=2)
    ranks = [Rank(run, place, {"at": at, "do": "freeze", "rank": 1}) for place in places(2)]
    output = ranks[0].finish(expect=1)
    assert "Failed: Rank 0 has waited 2 s at the start for rank 1. " in output


@pytest.mark.parametrize(("decodes", "call"), [(False, 2), (False, 3), (True, 2), (True, 3)])
def test_the_watchdog_takes_over_with_no_gap(tmp_path, corpus, unbroken, decodes, call):
    run = unbroken.copy(tmp_path) if decodes else Run(tmp_path, corpus)
    trouble = {"at": "gather", "call": call, "do": "freeze", "rank": 1, "decodes": decodes}
    ranks = [Rank(run, place, trouble, distributed__timeout_seconds=2) for place in places(2)]
    expected = "at the start for rank 1. " if call == 2 else "Rank 1 is dead or frozen"
    assert expected in ranks[0].finish(expect=1)


def test_ranks_that_all_wait_in_a_collective_end_the_job(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2, distributed__timeout_seconds=2, **NO_RESTARTS)
    black_hole = {"at": "all_reduce", "call": 3, "do": "sleep", "seconds": 1000, "rank": 1}
    Rank(run, {}, black_hole).finish(expect=1)
    assert run.status["message"].startswith("All ranks have waited for each other for 2 s.")


@pytest.mark.parametrize("at", ["connect", "init_process_group"])
def test_a_frozen_rank_that_holds_the_store_is_named(tmp_path, corpus, at):
    run = Run(tmp_path, corpus, distributed__join_seconds=2)
    ranks = [Rank(run, place, {"at": at, "do": "freeze", "rank": 0}) for place in places(2)]
    assert "at the start for rank 0 at 127.0.0.1:" in ranks[1].finish(expect=1)


def test_the_launcher_ends_a_job_that_lacks_a_rank_and_names_that_one_alone(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=3, distributed__timeout_seconds=2, **NO_RESTARTS)
    late = {"at": "connect", "do": "sleep", "seconds": 1000, "rank": 1}
    Rank(run, {}, late).finish(expect=1)
    assert run.status["status"] == "failed" and "for rank 1. " in run.status["message"]


def test_ranks_that_live_but_cannot_connect_are_told_to_check_the_network(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2, distributed__join_seconds=2, **NO_RESTARTS)
    cut_off = {"at": "init_process_group", "do": "sleep", "seconds": 1000}
    assert "All of them are alive" in Rank(run, {}, cut_off).finish(expect=1)


def test_a_late_rank_is_awaited_for_join_seconds(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2, distributed__timeout_seconds=1)
    late = {"at": "connect", "do": "sleep", "seconds": 2, "rank": 1, "only_joins": True}
    Rank(run, {}, late, distributed__join_seconds=60).finish()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stop_signal_ends_a_rank_that_waits_for_another(tmp_path, corpus, rank):
    run = Run(tmp_path, corpus, distributed__join_seconds=6)
    alone = Rank(run, places(2)[rank], cold=rank == 1)  # a forked one skips Python's teardown
    wait_until(lambda: f"for rank {1 - rank}" in alone.output)
    alone.process.send_signal(signal.SIGTERM)
    alone.finish(expect=75)


def test_a_port_that_is_taken_is_named(tmp_path, corpus):
    place = places(2)[0]
    with socket.create_server(("127.0.0.1", place["MASTER_PORT"])):
        output = Rank(Run(tmp_path, corpus), place).finish(expect=1)
    assert "Set MASTER_PORT to a free port" in output
