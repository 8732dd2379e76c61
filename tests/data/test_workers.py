import os
import shutil
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from asr_core.data import Augmentation
from asr_core.data.load import transport
from asr_core.data.load.loading import load
from asr_core.data.load.plan import item_at, items_at
from asr_core.data.load.workers import WorkerLost, Workers, default_num_workers
from tests.data.test_reader import make_reader
from tests.speech import audio_of
from tests.support import ENVIRONMENT, Run, wait_until
from tests.warm import Warm

CPU = torch.device("cpu")


def no_heartbeat():
    pass


@pytest.fixture(scope="module")
def reader(corpus, tmp_path_factory):
    """A reader of a corpus that no test changes."""
    return make_reader(shutil.copytree(corpus, tmp_path_factory.mktemp("workers") / "corpus"))


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(readers, count=1, timeout=30, **options):
            return stack.enter_context(closing(Workers(readers, count, timeout, CPU, **options)))

        yield start


def items(reader, *rows, epoch=None):
    return [item_at(reader.manifest, row, epoch=epoch) for row in rows]


def assert_as_read_here(loaded, reader, share):
    expected = load(reader, share, no_heartbeat)
    assert (loaded.places, loaded.unusable) == (expected.places, expected.unusable)
    ours, theirs = (vars(each.examples.batch(CPU, 0)) for each in (loaded, expected))
    for name in ("ids", "texts", "speakers", "languages", "columns"):
        assert ours.pop(name) == theirs.pop(name)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("ahead", [True, False])
def test_shares_come_collated_and_in_order(own_corpus, start, ahead):
    reader = make_reader(own_corpus)
    audio_of(own_corpus, "1-1-0003").write_bytes(b"")
    shares = [items(reader, *rows) for rows in (range(5, 24), [2, 3, 4], [], [3], [0])]
    workers = start([reader], 2, receives_ahead=ahead)
    workers.follow(reader, iter(shares))
    taken = [workers.take(no_heartbeat) for _ in range(6)]
    for number in (0, 1, 4):
        assert_as_read_here(taken[number], reader, shares[number])
    assert taken[2].examples is taken[3].examples is taken[5] is None
    assert [cause for cause, _ in taken[3].unusable.values()] == ["unreadable"]


@pytest.mark.parametrize("ahead", [True, False])
def test_the_next_share_arrives_before_it_is_asked_for_unless_memory_is_capped(
    reader, start, monkeypatch, ahead
):
    arrived = []
    receive = transport.receive
    workers = start([reader], receives_ahead=ahead)
    monkeypatch.setattr(transport, "receive", lambda *x, **k: arrived.append(receive(*x, **k)))
    workers.follow(reader, iter([items(reader, 0)]))
    if ahead:
        wait_until(lambda: arrived, seconds=20)
    else:
        time.sleep(0.5)
        assert not arrived


def test_following_another_reader_drops_what_is_under_way_and_its_faults(reader, start):
    def stuck_or_fatal(samples, rate):
        if len(samples) == 16_000:  # the first utterance
            psutil.Process().kill()
        time.sleep(0.2)
        return samples

    slow = replace(reader, augmentation=Augmentation(waveform=stuck_or_fatal))
    plain = reader
    workers = start([slow, plain], 2)
    workers.follow(slow, iter([items(slow, 0, epoch=0), items(slow, 1, epoch=0) * 300]))
    time.sleep(0.3)
    shares = [items(plain, 5, 6), items(plain, 7), items(plain, 8)]
    started = time.monotonic()
    workers.follow(plain, iter(shares))
    for share in shares:
        assert_as_read_here(workers.take(no_heartbeat), plain, share)
    assert time.monotonic() - started < 30  # the slow share would take a minute


def test_a_worker_that_freezes_in_the_middle_of_its_reply_is_replaced(reader, start):
    losses = []
    workers = start([reader], timeout=1, receives_ahead=False)
    share = items(reader, *range(24))
    workers.follow(reader, iter([share]))  # more than a socket holds
    (worker,) = workers._busy
    assert worker.connection.recv(1, 2)  # MSG_PEEK: the reply has begun
    psutil.Process(worker._process.pid).suspend()
    assert_as_read_here(workers.take(no_heartbeat, losses.append), reader, share)
    assert len(losses) == 1 and "frozen for 1 s" in str(losses[0])


def test_a_request_does_not_wait_for_a_frozen_worker(reader, start):
    workers = start([reader], timeout=1)
    many = items_at(reader.manifest, np.zeros(30_000, int), np.ones(30_000))
    psutil.Process(workers._idle[0]._process.pid).suspend()
    workers.follow(reader, iter([many]))  # more than a socket holds
    workers.follow(reader, iter([share := items(reader, 1)]))
    assert_as_read_here(workers.take(no_heartbeat), reader, share)


def test_only_losses_in_quick_succession_end_the_work(reader, start):
    workers = start([reader], receives_ahead=False)

    def lose_and_take(shares):
        workers._idle[0]._process.kill()
        workers._idle[0]._process.join()
        workers.follow(reader, iter([items(reader, 0)] * shares))
        assert all(workers.take(no_heartbeat) for _ in range(shares))

    for shares in (10, 10, 10, 1, 1):
        lose_and_take(shares)
    with pytest.raises(WorkerLost, match="SIGKILL"):
        lose_and_take(1)


def test_a_share_that_there_is_no_memory_to_receive_is_left_to_the_rank(reader, start, monkeypatch):
    empty = torch.empty
    workers = start([reader], receives_ahead=False)
    shares = [items(reader, 0), items(reader, 1)]
    workers.follow(reader, iter(shares))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda *_, **k: patch.undo() or empty(1 << 60))
        assert workers.take(no_heartbeat) is None
    assert_as_read_here(workers.take(no_heartbeat), reader, shares[1])


def test_features_that_are_not_finite_are_found_in_the_worker(reader, start):
    reader = replace(reader, augmentation=Augmentation(waveform=lambda x, _: x * np.float32("nan")))
    workers = start([reader])
    share = [*items(reader, 0, epoch=0), *items(reader, 1)]
    workers.follow(reader, iter([share]))
    loaded = workers.take(no_heartbeat)
    assert loaded.unusable[share[0]][0] == "non_finite" and loaded.places == {share[1]: 0}


def test_a_worker_gives_its_share_up_at_once_when_the_storage_has_gone(own_corpus, start):
    reader = make_reader(own_corpus, retry_seconds=0.5)
    shutil.rmtree(own_corpus)
    workers = start([reader])
    workers.follow(reader, iter([items(reader, *range(24))]))
    (worker,) = workers._busy
    assert workers.take(no_heartbeat) is None and worker.progress.value < 12


@pytest.mark.parametrize(
    ("device", "cores", "threads", "count"),
    [
        ("cuda", 1, 1, 1),
        ("cuda", 8, 1, 7),
        ("cuda", 8, 8, 7),
        ("cuda", 64, 1, 12),
        ("cpu", 8, 8, 0),
        ("cpu", 2, 4, 0),
        ("cpu", 2, 1, 1),
        ("cpu", 64, 16, 2),
    ],
)
def test_workers_get_the_cores_that_the_rank_can_spare(device, cores, threads, count):
    assert default_num_workers(torch.device(device), cores, threads) == count


def test_workers_that_an_error_has_left_unclosed_do_not_hold_up_the_exit(tmp_path):
    script = tmp_path / "unclosed.py"
    script.write_text(
        "import sys, time, torch\n"
        "from asr_core.data.load.workers import Workers\n"
        "sys.kept = Workers([], 2, 30, torch.device('cpu'))\n"
        "time.sleep(0.5)  # by then they ignore SIGTERM\n"
        "sys.exit(75)\n"
    )
    place = {"cwd": tmp_path, "env": os.environ | ENVIRONMENT, "log": tmp_path / "output.txt"}
    Run.started.append(Warm([script], **place))
    assert Run.started[-1].wait(timeout=30) == 75
