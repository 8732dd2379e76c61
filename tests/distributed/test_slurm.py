"""srun's tasks, with the variables that SLURM 22.05 gives them. `tests/slurm` has srun."""

import json
import os
from unittest import mock

import pytest

from asr_core.distributed import rendezvous, slurm
from tests.distributed.support import Rank, batch_script, tasks
from tests.support import RECIPE, Run, assert_same_objective


def adopted(environment):
    with mock.patch.dict(os.environ, {name: str(value) for name, value in environment.items()}):
        slurm.adopt_task()
        return dict(os.environ) if slurm.step() and rendezvous.is_rank() else None


def test_tasks_dealt_round_the_nodes_prepare_train_and_decode_as_one_job(
    tmp_path, corpus, without_dropout
):
    run = Run(tmp_path, corpus, model__dropout=0)
    for script, nodes in [("prepare.py", [0, 1]), ("train.py", [0, 1, 0]), ("decode.py", [0, 1])]:
        for rank in [Rank(run, task, script=RECIPE / script) for task in tasks(nodes)]:
            rank.finish()
    assert_same_objective(run, without_dropout)
    assert max(run.column("micro_batches")) == 3 and len(run.hypotheses("greedy")) == 5


def test_only_the_tasks_of_one_node_share_its_cores(tmp_path, corpus):
    script = tmp_path / "cores.py"
    script.write_text(
        "import os; os.sched_getaffinity = lambda _: set(range(8))\n"
        "from asr_core.system import cgroups; cgroups._quota = lambda: 1000\n"
        "from asr_core.distributed import group, slurm; slurm.adopt_task()\n"
        "ranks = group.Group(group.DistributedConfig(), 'cpu'); ranks.connect()\n"
        "print(ranks.gather(ranks.cores), flush=True); ranks.gather(None)\n"
    )
    ranks = [Rank(Run(tmp_path, corpus), task, script=script) for task in tasks([0, 1, 0])]
    assert json.loads(ranks[0].finish().splitlines()[-1]) == [4, 8, 4]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu7", "gpu7"),
        ("gpu[007-009,012],fat3", "gpu007"),
        ("fat3,gpu[1-2]", "fat3"),
        ("rack[2,4]-n[08-11]-ib", "rack2-n08-ib"),
    ],
)
def test_tasks_meet_on_the_first_node_at_a_port_of_their_step(nodes, first):
    variables = [task | {"SLURM_STEP_NODELIST": nodes} for task in tasks([0, 1], port=False)]
    one, other = map(adopted, variables)
    assert one["MASTER_ADDR"] == first and one["MASTER_PORT"] == other["MASTER_PORT"]
    assert adopted(variables[0] | {"SLURM_STEP_ID": 1})["MASTER_PORT"] != one["MASTER_PORT"]


def test_an_address_that_the_job_exports_is_kept():
    exported = {"MASTER_ADDR": "127.0.0.9", "MASTER_PORT": "1234", "WORLD_SIZE": "2"}
    assert adopted(tasks([0, 1])[1] | exported).items() >= (exported | {"RANK": "1"}).items()


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param(batch_script(4), id="a batch script"),
        pytest.param(tasks([0])[0] | {"SLURM_NTASKS": 4}, id="one task, as of submitit"),
        pytest.param(tasks([0, 0])[0] | {"SLURM_PTY_PORT": 1}, id="a shell"),
        pytest.param(tasks([0, 0])[1] | {"WORLD_SIZE": 1}, id="asked to be alone"),
        pytest.param(
            tasks([0, 1])[1] | {"RANK": 5, "WORLD_SIZE": 8, "MASTER_ADDR": "127.0.0.1"},
            id="under torchrun",
        ),
    ],
)
def test_other_processes_under_slurm_are_left_as_they_are(environment):
    assert adopted(environment) is None


def test_tasks_with_different_commands_are_told_how_to_run_on_their_own(tmp_path, corpus):
    run = Run(tmp_path, corpus)
    ranks = [Rank(run, task, seed=task["SLURM_PROCID"]) for task in tasks([0, 0])]
    assert "export WORLD_SIZE=1" in ranks[0].finish(expect=2)


def test_a_task_for_each_node_with_nproc_is_refused_aloud_on_any_node(tmp_path, corpus):
    rank = Rank(Run(tmp_path, corpus, distributed__nproc=4), tasks([0, 1])[1])
    assert "give srun --ntasks-per-node=4" in rank.finish(expect=2)
