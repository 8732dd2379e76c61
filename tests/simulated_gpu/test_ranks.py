"""Several ranks on simulated GPUs, whose NCCL waits for a dead rank until it is aborted."""

import json

from tests.distributed.support import Rank
from tests.support import ROOT, Run, assert_identical

ON_GPUS = {"device": "cuda", "train__accelerate": "false", "train__max_steps": 3}
ON_GPUS |= {"memory__preflight": False, "distributed__nproc": 2}
COUNTING = """
import json, os
from tests.faulty_train import launch, recipe
from tests.simulated_gpu.state import counting
from asr_core.drill.patching import around
from asr_core.trainer import Trainer

def count(method, *arguments):
    with counting() as counts:
        result = method(*arguments)
    found = {"launches": counts.launches, "waits": counts.waits.total(), "env": dict(os.environ)}
    with open(f"{method.__name__}-{os.environ['RANK']}.json", "w") as file:
        json.dump(found, file)
    return result

around(Trainer, "step", count)
around(Trainer, "save", count)
launch(recipe.train, recipe.Config)
"""
# After the death its GPU has left the bus, so that the next start sees one fewer.
VANISHING = """
import os, torch
from tests.faulty_train import launch, recipe

torch.cuda.device_count = lambda: 1 if os.path.exists("dead") else 2
launch(recipe.train, recipe.Config)
"""


def run_script(run, text, **options):
    script = run.folder / "script.py"
    script.write_text(text)
    return Rank(run, {"PYTHONPATH": ROOT}, script=script, **options).finish(traceback=True)


def test_a_death_inside_a_reduction_costs_no_update(tmp_path, corpus):
    reference = Run(tmp_path / "reference", corpus, **ON_GPUS).train()
    run = Run(tmp_path / "run", corpus, **ON_GPUS)
    once = str(tmp_path / "once")
    run.train(faults=[{"at": "reduction", "do": "kill", "rank": 0, "step": 3, "once": once}])
    assert [(each["step"], each["rank"]) for each in run.events("rescue")] == [(2, 1)]
    assert_identical(run, reference)


def test_the_job_goes_on_without_a_gpu_that_has_gone(tmp_path, corpus):
    run = Run(tmp_path, corpus, **ON_GPUS)
    fault = {"at": "forward", "do": "gpu_fault", "rank": 1, "step": 3, "once": "dead"}
    assert "bf16 on 1 x cuda" in run_script(run, VANISHING, faults=[fault])
    (recovered,) = run.events("recovered")
    assert (recovered["step"], recovered["ranks"], recovered["updates_lost"]) == (2, 1, 0)
    assert [each["ranks"] for each in run.events("restart")] == [2, 1]


def test_shards_travel_in_a_broadcast_for_each_rank(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__reduce_dtype="bf16", **ON_GPUS)
    run_script(run, COUNTING, distributed__shard_optimizer=True, checkpoint__every_steps=1)
    step, save = (json.loads((run.folder / f"{x}-0.json").read_text()) for x in ("step", "save"))
    assert (step["launches"]["nccl all_reduce"], step["launches"]["nccl broadcast"]) == (1, 2)
    assert step["waits"] <= 11 and save["waits"] <= 50
    assert step["env"]["NCCL_RUNTIME_CONNECT"] == "0"
