import re
import threading
import time
from contextlib import closing

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asr_core.records.timing import PARTS, Adviser, split_update_time
from asr_core.run.clock import DeviceClock
from tests.support import Run


def test_the_parts_add_up_and_tensorboard_has_them(unbroken):
    board = EventAccumulator(str(unbroken.exp_dir / "tensorboard")).Reload()
    for line in unbroken.metrics:
        parts = [line[f"{part}_seconds"] for part in PARTS]
        assert sum(parts) == pytest.approx(line["wall_seconds"], abs=1e-5)
        assert [seconds > 0 for seconds in parts] == [True, True, True, False, True]
    for part in PARTS:
        shown = [each.value for each in board.Scalars(f"seconds/{part}")]
        assert shown == pytest.approx(unbroken.column(f"{part}_seconds"))


def test_a_delay_shows_in_its_own_part_and_slow_loading_gets_one_line(tmp_path, corpus):
    run = Run(tmp_path, corpus, optim="madam", train__batch_seconds=2, train__max_steps=25)
    places = {"forward": "device", "optimizer": "optimizer"}
    faults = [{"at": at, "do": "slow", "step": n} for n, at in enumerate(places, 2)]
    run.train(faults=[*faults, {"at": "loading", "do": "starve"}])
    for line, part in zip(run.metrics[1:], places.values(), strict=False):
        assert line[f"{part}_seconds"] >= 0.05
    assert min(run.column("loading_seconds")) >= 0.05
    (advice,) = [line for line in run.output.splitlines() if "is starved" in line]
    assert "loader workers: 0" in advice and advice[9:] in (run.exp_dir / "train.log").read_text()


def test_the_split_is_that_of_the_rank_which_the_others_wait_for():
    waiting = {"loading": 0.0, "device": 2.0, "reduction": 6.0, "optimizer": 1.0}
    slowest = {"loading": 5.0, "device": 2.0, "reduction": 0.5, "optimizer": 1.0}
    assert list(split_update_time(10.0, [waiting, slowest]).values()) == [5.0, 1.5, 2.0, 0.5, 1.0]


def test_a_device_that_runs_by_itself_is_timed_only_while_it_is_busy():
    busy = threading.Event()
    asked = threading.Semaphore(0)

    def is_busy():
        asked.release()
        return busy.is_set()

    def wait_for_samples():
        started = time.perf_counter()
        assert all(asked.acquire(timeout=10) for _ in range(20))
        return time.perf_counter() - started

    with closing(DeviceClock(is_busy)) as clock:
        with clock.running():
            wait_for_samples()
            busy.set()
            seconds = wait_for_samples()
        time.sleep(0.1)  # busy, but not with an update
        assert clock.take_seconds() == pytest.approx(seconds, rel=0.3)
        assert clock.take_seconds() == 0


@pytest.mark.parametrize(
    ("device", "workers", "seconds", "words"),
    [
        ("cuda", 2, {"device": 8, "host": 1, "loading": 1}, None),
        ("cuda", 2, {"device": 5, "loading": 5}, "50% of the time, mostly for data.*num_workers"),
        ("cuda", 7, {"device": 5, "loading": 5}, "more cores"),
        ("cuda", 7, {"device": 4, "host": 5, "loading": 1}, "the host.*train.batch_seconds"),
        ("cuda", 7, {"device": 4, "host": 5, "micro_batches": 6}, "Allow more memory"),
        ("cuda", 7, {"device": 4, "reduction": 5}, "other ranks"),
        ("cpu", 0, {"device": 1, "host": 9}, None),
        ("cpu", 0, {"device": 7, "loading": 3}, None),
        ("cpu", 0, {"device": 4, "loading": 6}, "model is starved"),
    ],
)
def test_advice_names_the_largest_cause_once(device, workers, seconds, words):
    adviser = Adviser(torch.device(device), workers, cores=8, ranks=2)
    line = {f"{part}_seconds": seconds.get(part, 0) for part in PARTS}
    line["micro_batches"] = seconds.get("micro_batches", 2)
    first = line | {"loading_seconds": 1000}  # the workers have only just begun
    said = [advice for each in (first, *[line] * 99) if (advice := adviser.advise(each))]
    assert len(said) == bool(words) and all(re.search(words, each) for each in said)
