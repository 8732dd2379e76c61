"""A rank dies or freezes. The others save the last update, and the job goes on by itself."""

import re
import shutil
import signal

import psutil
import pytest

from asr_core.checkpoint.format import Checkpoint
from asr_core.distributed.config import DistributedConfig
from asr_core.launcher.restarts import RestartPolicy
from tests.distributed.support import Rank, places, tasks
from tests.distributed.test_ranks import ranks_of
from tests.support import (
    ROOT,
    Run,
    asr,
    assert_identical,
    assert_same_objective,
    free_port,
    wait_until,
)

QUICK = {"memory__preflight": False, "optim": "madam", "train__ema_decay": 0.9}
QUICK |= {"train__validate_every_steps": 4, "checkpoint__keep_best": 0, "model__decoder_layers": 0}
IMPATIENT = {"distributed__timeout_seconds": 2.5, "distributed__join_seconds": 60}
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
COUNTING_UPDATES = """
from contextlib import contextmanager
import torch
from tests.faulty_train import launch, recipe

@contextmanager
def start_training(cfg, build_loss, start=recipe.start_training, **parts):
    def build(data):
        loss = build_loss(data)
        return lambda model, batch, counter: loss(model, batch)

    counter = torch.nn.Module()
    counter.register_buffer("updates", torch.zeros(()))
    with start(cfg, build_loss=build, build_state=lambda _: {"counter": counter}, **parts) as x:
        step = x.step
        x.step = lambda update: (step(update), counter.updates.add_(1))
        yield x

recipe.start_training = start_training
launch(recipe.train, recipe.Config)
"""


@pytest.fixture(scope="module")
def on_three(tmp_path_factory, corpus):
    return Run(tmp_path_factory.mktemp("three"), corpus, **QUICK).train(distributed__nproc=3)


def once(folder, *faults):
    """Make each of the `faults`, given as (at, do, rank, step), strike once over all starts."""
    keys = ("at", "do", "rank", "step")
    return [
        dict(zip(keys, fault, strict=True), once=str(folder / f"struck-{number}"))
        for number, fault in enumerate(faults)
    ]


def steps_of(run, event):
    return [each["step"] for each in run.events(event)]


def test_a_death_in_any_part_of_an_update_costs_none(tmp_path, corpus, on_three):
    faults = [("backward", "kill", 2, 2), ("reduction", "segfault", 1, 3)]
    faults += [("validation", "kill", 0, 4), ("optimizer", "kill", 0, 5), ("stats", "kill", 0, 6)]
    faults += [("forward", "bug", 1, 8)]
    run = Run(tmp_path, corpus, **QUICK, distributed__nproc=3)
    run.train(faults=once(tmp_path, *faults), checkpoint__keep_last=9, traceback=True)
    assert len({run.state(step)["run"] for step in run.steps}) == 1
    assert steps_of(run, "rank_lost") == steps_of(run, "rescue") == [1, 2, 4, 5, 6, 7]
    assert steps_of(run, "recovered") == [1, 2, 4, 5, 6, 7]
    assert steps_of(run, "validation") == [4, 8]
    assert_identical(run, on_three)
    assert [each["message"] for each in run.events("rank_lost")][:2] == [
        "Rank 2 is gone.",
        "Rank 1 is gone.",
    ]
    assert "SIGSEGV. Restart 1 of 3, with all 3 ranks." in run.events("restart")[1]["message"]
    summary = "recovered 6x from a lost rank, at a cost of 0 updates"
    log = (run.exp_dir / "train.log").read_text()
    assert all(summary in text for text in (run.output, log, asr("inspect", run.exp_dir)))
    assert len(re.findall(r"step \d: Rank \d is gone", log)) == log.count("Restart 1 of 3") == 6


def test_a_recipes_own_state_follows_an_update_that_is_finished_alone(tmp_path, corpus):
    script = tmp_path / "counting.py"
    script.write_text(COUNTING_UPDATES)
    run = Run(tmp_path, corpus, script, train__max_steps=3, distributed__nproc=2, **QUICK)
    Rank(run, {"PYTHONPATH": ROOT}, faults=once(tmp_path, ("stats", "kill", 0, 2))).finish()
    assert steps_of(run, "rescue") == [2]
    counts = [int(each) for step in (2, 3) for each in run.tensors("extra", step).values()]
    assert counts == [2, 3]


def test_a_freeze_costs_no_update(tmp_path, corpus, on_three):
    run = Run(tmp_path, corpus, **QUICK, **IMPATIENT, distributed__nproc=3)
    run.train(faults=once(tmp_path, ("reduction", "pause", 0, 3), ("forward", "hang", 2, 7)))
    assert steps_of(run, "rescue") == [2, 6]
    stopped, stalled = (each["message"] for each in run.events("restart"))
    assert "Rank 0 is dead or frozen" in stopped and "Rank 2 is frozen" in stalled
    assert_identical(run, on_three)


def test_a_rank_that_cannot_come_back_is_left_out(tmp_path, corpus, without_dropout):
    run = Run(tmp_path, corpus, model__dropout=0, memory__limit_mb="[null,null,null]")
    broken = {"at": "start", "do": "gpu_fault", "rank": 2, "after": str(tmp_path / "struck-0")}
    faults = [*once(tmp_path, ("forward", "kill", 2, 4)), broken]
    run.train(faults=faults, distributed__nproc=3, traceback=True)
    assert [each["ranks"] for each in run.events("restart")] == [3, 2]
    assert "ranks after the last: 2" in run.output and steps_of(run, "recovered") == [3]
    assert_same_objective(run, without_dropout)


@pytest.mark.parametrize(
    ("settings", "restarts", "words"),
    [
        ({"distributed__max_restarts": 0}, 0, "Rank 1 (pid"),
        ({"distributed__max_restarts": 2, "distributed__min_ranks": 2}, 2, "min_ranks=2"),
    ],
)
def test_restarts_are_bounded_and_the_update_is_saved_all_the_same(
    tmp_path, corpus, settings, restarts, words
):
    run = Run(tmp_path, corpus, distributed__nproc=2, **settings)
    broken = {"at": "start", "do": "kill", "rank": 1, "after": str(tmp_path / "struck-0")}
    run.train(faults=[*once(tmp_path, ("forward", "kill", 1, 3)), broken], expect=1)
    assert run.status["status"] == "failed" and words in run.status["message"]
    assert words in run.output and len(run.events("restart")) == restarts and run.steps == [2]


@pytest.mark.parametrize(
    ("action", "words"), [("hang", "Rank 1 is frozen"), ("pause", "Rank 1 is dead or frozen")]
)
def test_without_restarts_a_freeze_ends_the_job_by_name(tmp_path, corpus, action, words):
    run = Run(tmp_path, corpus, **QUICK, **IMPATIENT, distributed__max_restarts=0)
    process = run.start(faults=once(tmp_path, ("forward", action, 1, 2)), distributed__nproc=2)
    run.wait_for_step(1, process)
    ranks = ranks_of(process)
    run.finish(process, expect=1)
    assert run.status["status"] == "failed" and words in run.status["message"]
    assert words in run.output and len(run.metrics) == 1
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)


def test_a_bug_on_all_ranks_is_not_retried(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2)
    run.train(faults=[{"at": "forward", "do": "bug", "step": 1}], expect=1, traceback=True)
    assert "a bug in the model" in run.status["message"] and not run.events("restart")


def test_a_bug_that_recurs_after_each_update_gets_one_restart(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2)
    run.train(faults=[{"at": "loop", "do": "bug", "rank": 0}], expect=1, traceback=True)
    assert "a bug in the model" in run.status["message"] and steps_of(run, "restart") == [1]


def test_a_divergence_is_no_loss(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2)
    run.train(faults=[{"at": "loss", "do": "nan", "step": 2}], expect=1)
    assert "diverged at step 2" in run.status["message"] and "Failed: The model has" in run.output
    assert not run.events("restart") and not run.steps


def test_a_restart_does_not_wind_up_the_time_limit(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2, train__max_steps=10_000, **IMPATIENT)
    run.train(faults=once(tmp_path, ("forward", "pause", 1, 1)), train__max_minutes=0.04, expect=75)
    assert run.events("restart") and run.steps == [1]


def test_a_sharded_run_goes_back_to_its_checkpoint_and_says_why(tmp_path, corpus, on_three):
    run = Run(tmp_path, corpus, **QUICK, distributed__nproc=3, checkpoint__every_steps=3)
    run.train(faults=once(tmp_path, ("forward", "kill", 1, 6)), distributed__shard_optimizer=True)
    (lost,) = run.events("rank_lost")
    assert "distributed.shard_optimizer=true" in lost["message"] and "at step 3" in lost["message"]
    (recovered,) = run.events("recovered")
    assert (recovered["step"], recovered["updates_lost"]) == (3, 2) and not run.events("rescue")
    assert run.column("loss") == pytest.approx(on_three.column("loss"), rel=1e-5)


@pytest.mark.parametrize(("rescuers_killed", "resumed"), [(1, 5), (2, 3)])
def test_a_death_during_the_rescue_leaves_the_checkpoints_whole(
    tmp_path, corpus, on_three, rescuers_killed, resumed
):
    run = Run(tmp_path, corpus, **QUICK, distributed__nproc=3, checkpoint__every_steps=3)
    faults = once(tmp_path, ("forward", "kill", 0, 6))
    # The first of these strikes the first rescuer before it could reach the second.
    for number in range(rescuers_killed):
        marker = str(tmp_path / f"rescuer-{number}")
        faults.append({"at": "save", "do": "kill", "step": 6, "once": marker})
    run.train(faults=faults, checkpoint__keep_last=9, checkpoint__background=False)
    assert steps_of(run, "recovered") == [resumed] and not run.events("damaged_checkpoint")
    assert not any(Checkpoint(run.checkpoint(step)).find_damage() for step in run.steps)
    assert not list(run.exp_dir.glob("checkpoints/.*"))
    assert_identical(run, on_three)


@pytest.mark.parametrize("action", ["kill", "pause"])
def test_sruns_tasks_save_when_rank_0_is_lost_on_another_node(tmp_path, corpus, action):
    run = Run(tmp_path, corpus, **QUICK, **IMPATIENT)
    faults = once(tmp_path, ("backward", action, 0, 4))
    ranks = [Rank(run, task, faults=faults) for task in tasks([0, 1, 1])]
    for rank in ranks[1:]:
        rank.finish(expect=1)
    assert run.steps == steps_of(run, "rescue") == steps_of(run, "rank_lost") == [3]
    assert run.status["status"] == "failed" and "Rank 0 is " in run.status["message"]


def test_a_rank_that_wakes_after_a_later_start_writes_nothing(tmp_path, corpus):
    run = Run(tmp_path, corpus, **QUICK, **IMPATIENT)
    faults = once(tmp_path, ("stats", "pause", 1, 3))
    ranks = [Rank(run, task, faults=faults) for task in tasks([0, 1])]
    ranks[0].finish(expect=1)
    shutil.rmtree(run.exp_dir / "checkpoints")
    run.here(train__max_steps=1)
    records = [(run.exp_dir / name).read_text() for name in ("status.json", "events.jsonl")]
    ranks[1].process.send_signal(signal.SIGCONT)
    ranks[1].finish(expect=1)
    assert run.steps == [1]
    assert records == [(run.exp_dir / x).read_text() for x in ("status.json", "events.jsonl")]


def test_ranks_that_are_asked_to_stop_do_not_wait_long_for_a_silent_one(tmp_path, corpus):
    run = Run(tmp_path, corpus, **QUICK)
    hurry = {"at": "connect", "do": "hurry"}
    faults = once(tmp_path, ("backward", "pause", 1, 3), ("backward", "term", 0, 3))
    ranks = [Rank(run, task, hurry, faults=faults) for task in tasks([0, 1])]
    ranks[0].finish(expect=75)
    assert run.steps == [2] and run.status["status"] == "stopped"


def test_ranks_without_a_launcher_report_a_rescue_that_fails(tmp_path, corpus):
    run = Run(tmp_path, corpus, **QUICK)
    faults = once(tmp_path, ("backward", "kill", 1, 3), ("save", "memory_error", 0, 3))
    ranks = [Rank(run, place, faults=faults) for place in places(2)]
    ranks[0].finish(expect=1)
    assert "out of memory" in run.events("rescue_failed")[0]["message"] and not run.steps


@pytest.mark.parametrize("nodes", [1, pytest.param(3, marks=pytest.mark.long)])
def test_torchrun_goes_on_after_a_death_and_a_freeze(tmp_path, corpus, on_three, nodes):
    run = Run(tmp_path, corpus, **QUICK, **IMPATIENT)
    faults = [("backward", "kill", 0, 3), ("forward", "pause", 1, 7)][: 2 if nodes == 1 else 1]
    runner = [*TORCHRUN, f"--nnodes={nodes}", f"--nproc-per-node={3 // nodes}", "--max-restarts=3"]
    runner += [f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    for process in [run.start(runner=runner, faults=once(tmp_path, *faults)) for _ in range(nodes)]:
        run.finish(process, traceback=True)
    assert steps_of(run, "rescue") == steps_of(run, "recovered") == [x[3] - 1 for x in faults]
    assert len(run.events("crash")) == len(faults) and run.status["status"] == "finished"
    assert_identical(run, on_three)


def test_one_of_two_torchrun_agents_leaves_and_joins_again(tmp_path, corpus, monkeypatch):
    # Without this, a torchrun that joins late waits in vain for an address, and so ends the job.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    epochs = 16
    run = Run(tmp_path, corpus, **QUICK, train__max_steps="null", train__max_epochs=epochs)
    run.overrides["train.validate_every_steps"] = "null"
    runner = [*TORCHRUN, "--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=9", "--rdzv-id=1"]
    runner += [f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    timing = "last_call_timeout=2,keep_alive_interval=1"
    slow = tmp_path / "slow"  # While this exists, the run is too slow to end before the return.
    slow.touch()
    pace = [{"at": "forward", "do": "slow", "after": str(slow)}] * 8

    def start_agent(is_host):
        conf = f"--rdzv-conf={timing},is_host={is_host}"
        return run.start(runner=[*runner, conf], faults=pace)

    def wait_for_updates_on(ranks):
        before = len(run.metrics)
        wait_until(lambda: run.column("micro_batches")[before:].count(ranks) >= 3, interval=0.2)

    staying = start_agent(is_host=True)
    leaving = start_agent(is_host=False)
    wait_for_updates_on(2)
    # After SIGTERM all stop together, and there is nothing to recover.
    for how, costs in ((signal.SIGTERM, []), (signal.SIGKILL, [0])):
        (rank,) = psutil.Process(leaving.pid).children()
        leaving.send_signal(how)
        wait_for_updates_on(1)
        assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE
        leaving = start_agent(is_host=False)
        wait_for_updates_on(2)
        assert [each["updates_lost"] for each in run.events("recovered")] == costs
    slow.unlink()
    assert staying.wait(300) == 0 and leaving.wait(60) == 0
    assert run.column("step") == list(range(1, len(run.metrics) + 1))
    assert len(run.events("recovered")) == 1
    for epoch in range(epochs):
        names = [x for line in run.metrics if line["epoch"] == epoch for x in line["utterances"]]
        assert sorted(names) == [f"1-1-{n:04d}" for n in range(24)]


def policy_after(*starts, **settings):
    """Each start is the set of its lost slots. A list stands for one that has made progress."""
    policy = RestartPolicy(DistributedConfig(nproc=4, **settings))
    for lost in starts:
        policy.record_loss(set(lost), has_advanced=isinstance(lost, list))
    return None if policy.explain_giving_up() else policy.slots


def test_which_ranks_start_again():
    everyone = [0, 1, 2, 3]
    assert policy_after(*[[1]] * 20) == policy_after([1], {2}, {1}) == everyone
    assert policy_after([1], {1}) == policy_after([0], {1}, {1}) == [0, 2, 3]
    assert policy_after([1], {1}, [0]) == [0, 2, 3]
    assert policy_after([1], {1}, [0], {0}) == [2, 3]
    assert policy_after([1, 2], {1, 2}) == [0, 3]
    assert policy_after([1], {1}, min_ranks=4) == everyone
    # The losses have gone on without it, as with an utterance that kills whichever rank has it.
    assert policy_after([1], {1}, {0}) == everyone
    assert policy_after([1], {1}, {0}, {0}, {0}, max_restarts=5) == everyone
    assert policy_after([1], {1}, {0}, {0}) is policy_after([1], {2}, max_restarts=1) is None
