"""Optimizers, groups and schedules that a recipe brings."""

import copy
import json
import math
import random
from functools import partial

import pytest
import torch
from torch import nn

from asr_core.errors import Refused
from asr_core.optim import Madam
from asr_core.optim.build import OptimConfig
from asr_core.optim.custom import CustomOptimizer
from asr_core.optim.groups import GroupConfig
from asr_core.optim.optimization import Optimization
from asr_core.optim.schedules import ScheduleConfig
from asr_core.storage import state_dicts
from tests.run.support import rewound
from tests.seams import train_with
from tests.support import Run, assert_identical


class Awkward(torch.optim.Optimizer):
    """It keeps state in each way that torch's loading, or a first step of zeros, would spoil."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})
        self.state["all"] = {
            "first": [param.detach().clone() for param in self.param_groups[0]["params"]]
        }

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            group["spread"] = group.get("spread", 1.0) * 0.9
            for param, first in zip(group["params"], self.state["all"]["first"], strict=True):
                if param.grad is None:
                    continue
                if not (state := self.state[param]):
                    state |= {"kind": "new", "sum": param.grad.double() + 1 / 3, "norms": []}
                    state |= {"least": torch.tensor(math.inf), "odd": torch.tensor(2**40 + 1)}
                state["sum"] += param.grad
                state["norms"] = [*state["norms"], param.grad.norm()]
                noise = torch.randn(()) + random.random() + state["odd"] % 2 + len(state["kind"])
                change = state["sum"] / sum(state["norms"]).add(1) + noise / group["count"]
                param -= group["lr"] * (change * group["spread"] + param - first)


class Counting(torch.optim.SGD):
    """With a `state_dict` of its own."""

    steps = 0

    def step(self):
        self.steps += 1
        for param in self.param_groups[0]["params"]:
            param.grad /= self.steps
        super().step()

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state.pop("steps")
        super().load_state_dict(state)


NAMES = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop"
KINDS = [getattr(torch.optim, name) for name in NAMES.split()]
KINDS += [Madam, Awkward, partial(Counting, momentum=0.9, dampening=0.5)]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: getattr(kind, "__name__", "Counting"))
def test_any_optimizer_steps_as_by_itself_also_across_a_save(kind):
    def step(model, optimizer, number):
        torch.manual_seed(number)
        random.seed(number)
        model(torch.randn(5, 4)).square().sum().backward()
        optimizer.step()

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    wrapped_model = copy.deepcopy(plain)
    reference = kind(plain.parameters(), lr=0.01)
    custom = CustomOptimizer(wrapped_model, lambda: kind(wrapped_model.parameters(), lr=0.01))
    for number in range(6):
        if number == 3:
            outline, tensors = state_dicts.split(custom.state_dict(), "it")
            outline = json.loads(json.dumps(outline))
            tensors = copy.deepcopy(tensors)
            custom = CustomOptimizer(
                wrapped_model, lambda: kind(wrapped_model.parameters(), lr=0.01)
            )
            custom.load_state_dict(partial(state_dicts.join, outline, tensors.get))
        step(plain, reference, number)
        step(wrapped_model, custom, number)
        reference.zero_grad()
        custom.gradients.zero()
    torch.testing.assert_close(wrapped_model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_state_that_is_still_to_come_has_its_memory_held_also_while_frozen():
    model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 50, bias=False))
    custom = CustomOptimizer(model, lambda: torch.optim.Adamax(model.parameters()))

    def held():
        return sum(each.nbytes for each in custom._reserved.values())

    assert held() == 2 * 4 * (10_000 + 5000) + 2 * 4
    custom.gradients.keep_only(0b01)
    custom.step()
    assert held() == 2 * 4 * 5000 + 4


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda x: torch.optim.LBFGS(x.parameters()), "without a closure"),
        (lambda x: torch.optim.SGD([x.weight]), "bias is in 0 of"),
        (lambda x: [torch.optim.SGD(x.parameters()), torch.optim.SGD([x.bias])], "bias is in 2 of"),
        (lambda x: torch.optim.SGD([*x.parameters(), torch.ones(1)]), "not the model's"),
        (lambda x: x, "must return a torch optimizer"),
    ],
)
def test_an_optimizer_that_cannot_serve_is_refused_at_the_start(build, words):
    model = nn.Linear(2, 2)
    with pytest.raises(Refused, match=words):
        CustomOptimizer(model, partial(build, model))


def test_an_optimizer_that_draws_resumes_exactly(tmp_path, corpus):
    seams = {"build_optimizer": lambda model: Awkward(model.parameters(), 1e-2)}
    reference = Run(tmp_path / "reference", corpus, train__max_steps=4, checkpoint__every_steps=2)
    train_with(reference, **seams)
    assert_identical(train_with(rewound(reference, 2, tmp_path), **seams), reference)


def test_other_state_is_refused_at_load_and_reset_optimizer_drops_it(tmp_path, corpus):
    run = Run(
        tmp_path, corpus, optim="custom", optim__target="torch.optim.Adam", train__max_steps=2
    )
    run.here().overrides["train.max_steps"] = 3
    adam = {"optim": "adam", "optim__target": None}
    for change, words in [
        ({"optim__args__amsgrad": True}, "max_exp_avg_sq"),
        ({"optim__target": "torch.optim.Adamax"}, "state of Adam, which Adamax"),
        (adam, "state of Adam, which optim=adam"),
    ]:
        output = run.here(expect=2, **change).output
        assert words in output and "checkpoint.reset_optimizer=true" in output
    run.here(optim__args="{betas:[0.5,0.5]}", model__layers=3, checkpoint__partial_weights=True)
    steps = [int(run.tensors("optimizer")[f"blocks.{n}.norms.0.bias/step"]) for n in (0, 2)]
    assert steps == [3, 1]
    run.overrides |= {"train.max_steps": 4, "model.layers": 3, "optim.args.amsgrad": True}
    assert (
        int(run.here(checkpoint__reset_optimizer=True).tensors("optimizer")["norm.bias/step"]) == 1
    )


@pytest.fixture(scope="module")
def initial_weights(tmp_path_factory, corpus):
    return Run(tmp_path_factory.mktemp("initial"), corpus, train__max_steps=0).here().tensors()


@pytest.mark.parametrize(
    "options",
    [
        {"optim": "adamw"},
        {"optim": "madam"},
        {"optim": "custom", "optim__target": "torch.optim.AdamW"},
    ],
    ids=lambda options: options["optim"],
)
def test_groups_scale_the_rate_and_the_first_match_wins(tmp_path, corpus, initial_weights, options):
    options = options | {"schedule": "constant", "optim__lr": 1e-3, "checkpoint__every_steps": 1}
    groups = "[{match:'subsampling.*',lr_scale:0},{match:'*.bias',lr_scale:2}]"
    run = Run(tmp_path / "reference", corpus, optim__groups=groups, train__max_steps=2, **options)
    stepped = run.here().tensors(step=1)
    moved = {name: float((x - initial_weights[name]).abs().max()) for name, x in stepped.items()}
    assert not any(x for name, x in moved.items() if name.startswith("subsampling."))
    # Adam's first step is the learning rate itself.
    assert [moved["norm.bias"], moved["norm.weight"]] == pytest.approx([2e-3, 1e-3], rel=0.11)
    assert run.column("lr") == [1e-3, 1e-3]
    assert_identical(rewound(run, 1, tmp_path).here(), run)


def test_a_groups_weight_decay_replaces_the_optimizers(tmp_path, corpus):
    run = Run(
        tmp_path, corpus, optim="adamw", schedule="constant", optim__lr=1e-3, train__max_steps=1
    )
    tensors = run.here(optim__groups="[{match:norm.weight,weight_decay:500}]").tensors()
    means = [float(tensors[name].mean()) for name in ("norm.weight", "blocks.0.norms.0.weight")]
    assert means == pytest.approx([0.5, 1], abs=2e-3)


def test_the_rates_of_a_recipes_own_groups_are_their_peaks(tmp_path, corpus):
    built = []
    rates = []

    def build(model):
        first, *rest = model.parameters()
        built.append(torch.optim.SGD([{"params": [first], "lr": 0.2}, {"params": rest}], lr=0.01))
        return built[-1]

    def note(trainer, metrics):
        rates.extend(group["lr"] for group in built[-1].param_groups)

    seams = {"build_optimizer": build, "schedule": lambda step, epoch: 1 / step, "after_step": note}
    run = train_with(Run(tmp_path, corpus, train__max_steps=2), **seams)
    train_with(run, overrides={"train__max_steps": 3}, **seams)
    train_with(
        run, overrides={"train__max_steps": 4, "checkpoint__reset_lr_scheduler": True}, **seams
    )
    assert rates == pytest.approx([x / step for step in (1, 2, 3, 1) for x in (0.2, 0.01)])

    seams["after_step"] = lambda *_: built[-1].param_groups[0].update(lr=0.5)
    train_with(run, overrides={"train__max_steps": 9}, expect=2, **seams)
    assert "changed from outside" in run.output and run.steps[-1] == 5


@pytest.mark.parametrize(
    ("optim", "schedule", "words"),
    [
        (OptimConfig(groups=[GroupConfig("*")]), ScheduleConfig(), "would ignore optim.groups"),
        (OptimConfig(), ScheduleConfig(factor=2), "schedule.factor would replace"),
    ],
)
def test_settings_that_clash_with_a_recipes_own_optimizer_are_refused(optim, schedule, words):
    def build(model):
        return torch.optim.SGD(model.parameters())

    with pytest.raises(Refused, match=words):
        Optimization(nn.Linear(2, 2), optim, schedule, precision="fp32", build=build)


def test_a_schedule_by_config_may_lie_beside_the_recipe(tmp_path, corpus, monkeypatch):
    (tmp_path / "my_rates.py").write_text("def falling(step, epoch, top): return top - step")
    monkeypatch.syspath_prepend(tmp_path)
    run = Run(tmp_path, corpus, schedule="custom", schedule__target="my_rates.falling")
    assert "missing a required argument: 'top'" in run.here(expect=2).output
    run.here(schedule__args__top=3, expect=2)
    assert run.column("lr") == pytest.approx([2e-3, 1e-3, 0]) and run.steps == [3]
    assert "gives -1 for step 4" in run.output
