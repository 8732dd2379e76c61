import os
import signal

import psutil

from tests.support import (
    Run,
    assert_same_objective,
    gradient_gap,
    wait_until,
)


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


def test_bf16_on_the_wire_rounds_the_gradient_and_the_ranks_agree(
    tmp_path, corpus, without_dropout
):
    run = Run(tmp_path, corpus, model__dropout=0, train__max_steps=2)
    run.train(distributed__nproc=2, distributed__reduce_dtype="bf16")
    assert 1e-4 < gradient_gap(run, without_dropout, step=2) < 1e-2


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
    freeze = {"at": "forward", "do": "freeze", "step": 2}
    run.train(faults=[freeze], train__max_steps=3, model__layers=2)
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
