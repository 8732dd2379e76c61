import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from asr_core.checkpoint import parts
from asr_core.errors import Refused
from asr_core.optim.build import OptimConfig
from asr_core.optim.optimization import Optimization
from asr_core.optim.schedules import ScheduleConfig
from asr_core.optim.sharding import _assign_owners
from asr_core.run.fitting import ParameterCopies
from tests.support import Run, assert_identical, assert_same_objective

IN_FLOAT64 = Path(__file__).with_name("float64_train.py")
SHARDED = {"distributed__shard_optimizer": True, "distributed__nproc": 2}
OPTIMIZERS = {
    "adamw": {"optim": "adamw", "optim__amsgrad": True, "train__ema_decay": 0.9},
    "madam": {"optim": "madam", "optim__limit_grad_factor": 1.01, "train__clip_norm": "null"},
    "adagrad": {"optim": "custom", "optim__target": "torch.optim.Adagrad"},
}


@pytest.mark.parametrize(("name", "ranks"), [("adamw", 3), ("madam", 2), ("adagrad", 2)])
def test_sharded_and_plain_starts_in_turn_give_a_plain_runs_weights_in_float64(
    tmp_path, corpus, name, ranks
):
    options = OPTIMIZERS[name] | {"model__dropout": 0, "schedule__warmup_steps": 1}
    options |= {"optim__groups": "[{match:'decoder.*',lr_scale:0.5}]", "script": IN_FLOAT64}
    options |= {"memory__preflight": False, "train__batch_seconds": 5}
    reference = Run(tmp_path / "reference", corpus, **options).train(train__max_steps=4)
    run = Run(tmp_path, corpus, **options).train(train__max_steps=2, **SHARDED)
    run.train(train__max_steps=3)
    run.train(train__max_steps=4, **SHARDED | {"distributed__nproc": ranks})
    assert len(re.search(r"state by rank, in MB: (.*)", run.output)[1].split(", ")) == ranks
    assert not run.events("repair")
    for file in ["model", "optimizer", "ema"] if name == "adamw" else ["model", "optimizer"]:
        assert run.tensors(file)["norm.weight" if file != "optimizer" else "norm.weight/step"].any()
        torch.testing.assert_close(run.tensors(file), reference.tensors(file), atol=1e-8, rtol=1e-7)
    assert run.tensors()["norm.weight"].dtype == torch.float64
    assert run.state()["files"] == reference.state()["files"]
    assert [x.name for x in run.checkpoint().parent.glob(".*")] == []


def test_shards_change_no_byte_of_the_tensors_also_after_a_kill_in_a_save(tmp_path, corpus):
    options = {"train__max_steps": 2, "checkpoint__every_steps": 1}
    reference = Run(tmp_path / "reference", corpus, distributed__nproc=2, **options).train()
    run = Run(tmp_path, corpus, **options, **SHARDED)
    fault = {"at": "save", "do": "kill", "rank": 1, "step": 2}
    run.train(faults=[fault], distributed__max_restarts=0, expect=1)
    assert run.steps == [1]
    assert_identical(run.train(), reference)
    for name in ("optimizer.safetensors", "model.safetensors"):
        assert (run.checkpoint() / name).read_bytes() == (
            reference.checkpoint() / name
        ).read_bytes()
    assert not list(run.checkpoint().parent.glob(".*"))


def test_a_shard_that_fails_to_save_or_to_step_hangs_nobody_and_loses_nothing(tmp_path, corpus):
    options = {"optim": "madam", "model__dropout": 0, "train__max_steps": 4}
    run = Run(tmp_path, corpus, checkpoint__every_steps=1, **options, **SHARDED)
    faults = [{"at": "save", "do": "memory_error", "rank": 1, "step": 2}]
    # This strikes only the rank that owns one particular parameter.
    faults.append({"at": "optimizer", "do": "oom", "step": 4})
    run.train(faults=faults, expect=75)
    assert run.steps == [1, 3] and len(run.events("save_failed")) == 1
    assert "ran out of memory in the optimizer's step" in run.output
    assert_same_objective(run.train(), Run(tmp_path / "reference", corpus, **options).here())


def test_a_model_that_fits_only_in_shards_is_told_so_and_then_fits(tmp_path, corpus):
    """Its weights take 72 MB: 290 MB with gradients and Adam's state, or 218 MB in two shards."""
    large = {"model__dim": 512, "model__hidden_dim": 2048, "model__layers": 3}
    run = Run(tmp_path, corpus, model__decoder_layers=0, distributed__nproc=2, **large)
    run.overrides["train.max_steps"] = 0
    run.overrides["memory.wait_seconds"] = 1  # One rank may just build the model, and then wait.
    floor = int(re.search(r"alone take (\d+)", run.train(memory__limit_mb=50, expect=2).output)[1])
    output = run.train(memory__limit_mb=floor + 280, expect=2).output
    assert "shard_optimizer=true would free 72 MB" in output
    run.train(memory__limit_mb=floor + 280, distributed__shard_optimizer=True)


def test_a_refusal_names_sharding_only_where_it_would_help():
    assert "would free 100 MB" in ParameterCopies(1, 2, ranks=2).remedy(100, lacking_mb=99)
    assert not ParameterCopies(1, 2, ranks=2).remedy(100, lacking_mb=101)
    assert not ParameterCopies(1, 2, ranks=1).remedy(100)
    assert not ParameterCopies(1, 2, ranks=2, is_sharded=True).remedy(100)


class NormalisedSgd(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


class BatchingSgd(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["of_all"] = torch.ones(16)
        super().step()


def shard_of(rank, ranks, config=None, build=None):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8)))
    group = SimpleNamespace(rank=rank, size=ranks)
    settings = config or OptimConfig(), ScheduleConfig()
    return Optimization(model, *settings, precision="fp32", build=build, shards=group)


@pytest.mark.parametrize("kind", [NormalisedSgd, BatchingSgd])
def test_an_optimizer_that_couples_its_parameters_is_refused(kind):
    with pytest.raises(Refused, match=f"{kind.__name__} .*shard_optimizer=false"):
        shard_of(1, 2, build=lambda model: kind(model.parameters(), 0.1))


@pytest.mark.parametrize("name", ["adam", "madam", "Adagrad", "Adafactor", "NAdam"])
def test_each_of_four_ranks_takes_memory_for_a_quarter_of_the_state(name):
    custom = OptimConfig("custom", target=f"torch.optim.{name}")
    config = OptimConfig(name) if name.islower() else custom
    whole = shard_of(0, 1, config).state_bytes
    assert [4 * shard_of(n, 4, config).state_bytes for n in range(4)] == [whole] * 4 and whole


@given(st.lists(st.integers(1, 10**6), min_size=1), st.integers(1, 9))
def test_no_rank_has_more_than_its_share_and_one_parameter(sizes, ranks):
    owners = _assign_owners(sizes, ranks)
    loads = [sum(x for x, at in zip(sizes, owners, strict=True) if at == n) for n in range(ranks)]
    assert max(loads) <= sum(sizes) / ranks + max(sizes) and loads[0] > 0


def test_joined_parts_hold_every_kind_of_tensor(tmp_path):
    kinds = [torch.bool, torch.uint8, torch.bfloat16, torch.float64, torch.int32, torch.float8_e5m2]
    tensors = {f"é{n}": torch.arange(n).to(kind) for n, kind in enumerate(kinds)}
    paths = [tmp_path / str(n) for n in range(3)]
    for path, names in zip(paths, ([*tensors][::2], [], [*tensors][1::2]), strict=True):
        save_file({name: tensors[name] for name in names}, path)
    parts.join(paths, tmp_path / "whole")
    torch.testing.assert_close(load_file(tmp_path / "whole"), tensors, atol=0, rtol=0)
    paths[2].write_bytes(paths[2].read_bytes()[:-1])
    with pytest.raises(OSError, match="ends within"):
        parts.join(paths, tmp_path / "whole")
