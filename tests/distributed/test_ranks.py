import os
import signal

import psutil
import pytest

from tests.run.support import rewound
from tests.support import (
    RECIPE,
    Run,
    assert_identical,
    assert_same_objective,
    free_port,
    gradient_gap,
    wait_until,
)

TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--max-restarts=3"]
IMPATIENT = {
    "distributed__nproc": 2,
    "distributed__timeout_seconds": 3,
    "distributed__join_seconds": 60,
}


def ranks_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "resource_tracker" not in str(child.cmdline())]


def test_spawned_ranks_see_the_same_utterances_and_reduce_the_same_gradient(
    tmp_path, corpus, without_dropout
):
    run = Run(tmp_path, corpus, model__dropout=0, distributed__nproc=2)
    # A launcher in this process starts fresh interpreters, where a warm one would fork.
    run.here(checkpoint__every_steps=1, checkpoint__keep_last=20)
    assert_same_objective(run, without_dropout)
    assert gradient_gap(run, without_dropout, step=1) < 1e-5
    assert max(run.column("micro_batches")) == 2


def test_the_comparison_of_gradients_fails_for_a_wrong_normaliser(tmp_path, corpus):
    fault = [{"at": "forward", "do": "average"}]
    one, two = (
        Run(tmp_path / str(ranks), corpus, model__dropout=0, train__max_steps=1).train(
            faults=fault, distributed__nproc=ranks
        )
        for ranks in (1, 2)
    )
    assert gradient_gap(two, one) > 0.1


def test_a_rank_without_utterances_and_a_layer_without_gradients_hang_nothing(tmp_path, corpus):
    run = Run(tmp_path, corpus, train__batch_seconds=0.5, optim="adamw", distributed__nproc=2)
    run.train(faults=[{"at": "forward", "do": "freeze", "step": 2}], train__max_steps=3)
    assert run.column("micro_batches") == [1] * 3
    state = run.tensors("optimizer")
    assert [int(state[f"blocks.{n}.norms.0.weight/step"]) for n in (0, 1)] == [2, 3]


def test_the_number_of_ranks_may_change_in_the_middle_of_an_epoch(
    tmp_path, corpus, without_dropout
):
    run = Run(tmp_path, corpus, model__dropout=0)
    for ranks, steps in [(2, 2), (1, 4), (3, 8)]:
        run.train(distributed__nproc=ranks, train__max_steps=steps)
    assert_same_objective(run, without_dropout)
    first = [name for line in run.metrics if line["epoch"] == 0 for name in line["utterances"]]
    assert sorted(first) == [f"1-1-{n:04d}" for n in range(24)]


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.long)])
def test_torchrun_recovers_from_a_killed_rank(tmp_path, corpus, nodes):
    reference = Run(tmp_path / "reference", corpus, train__max_steps=4, checkpoint__every_steps=2)
    reference.train(distributed__nproc=2)
    run = rewound(reference, 2, tmp_path)
    marker = tmp_path / "killed"
    fault = {"at": "backward", "do": "kill", "rank": 1, "step": 4, "once": str(marker)}
    runner = [*TORCHRUN, f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}"]
    runner += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    for process in [run.start(runner=runner, faults=[fault]) for _ in range(nodes)]:
        run.finish(process, traceback=True)
    assert marker.exists() and len(run.events("crash")) == 1
    assert run.events("resume") and run.status["status"] == "finished"
    assert_identical(run, reference)


@pytest.mark.parametrize(
    ("action", "words"), [("kill", "Rank 1 (pid"), ("hang", "Rank 1 is frozen")]
)
def test_a_dead_or_stuck_rank_ends_the_job_by_name(tmp_path, corpus, action, words):
    run = Run(tmp_path, corpus, **IMPATIENT)
    run.train(faults=[{"at": "forward", "do": action, "rank": 1, "step": 2}], expect=1)
    assert run.status["status"] == "failed" and words in run.status["message"]
    assert words in run.output and len(run.metrics) == 1


def test_a_rank_that_is_stopped_dead_ends_the_job_by_name(tmp_path, corpus):
    script = tmp_path / "short_grace.py"  # The launcher waits in vain for the stopped rank to end.
    script.write_text(
        "import runpy, sys; from asr_core.launcher import spawn; spawn._GRACE_SECONDS = 1\n"
        f"sys.path.insert(0, {str(RECIPE)!r})\n"
        f"runpy.run_path({str(RECIPE / 'train.py')!r}, run_name='__main__')\n"
    )
    run = Run(tmp_path, corpus, script, **IMPATIENT)
    process = run.start(train__max_steps=10_000)
    run.wait_for_step(2, process)
    ranks = sorted(ranks_of(process), key=lambda rank: rank.pid)
    ranks[0].suspend()
    run.finish(process, expect=1)
    assert "Rank 0 is dead or frozen" in run.status["message"] and run.events("frozen")
    assert not any(rank.is_running() for rank in ranks)


def test_ranks_and_workers_die_with_their_launcher(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2, data__num_workers=1)
    process = run.start(train__max_steps=10_000)
    run.wait_for_step(2, process)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 4
    os.kill(process.pid, signal.SIGKILL)

    def is_gone(member):
        try:
            return member.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, family)), seconds=10)


def test_a_signal_to_the_launcher_or_to_any_rank_saves_and_exits_75(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2, train__max_steps=10_000)
    for number, target in [
        (signal.SIGUSR1, lambda p: p),
        (signal.SIGTERM, lambda p: ranks_of(p)[1]),
    ]:
        before = len(run.metrics)
        process = run.start()
        run.wait_for_step(before + 2, process)
        target(process).send_signal(number)
        run.finish(process, expect=75)
        assert run.status["status"] == "stopped" and run.steps[-1] == len(run.metrics)
