"""Weights that are not contiguous get the steps that they would get if they were."""

import pytest
import torch
from torch import nn

from asr_core.optim.build import OptimConfig
from asr_core.optim.optimization import Optimization
from asr_core.optim.schedules import ScheduleConfig
from tests.run.support import rewound
from tests.seams import train_with
from tests.support import Run, assert_identical

FUSED = {"name": "custom", "target": "torch.optim.Adam", "args": {"fused": True}}
LAYOUTS = {
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "with gaps": lambda x: torch.stack([x, x], -1)[..., 0],
}


def lay_out(model, layout="channels last"):
    for param in model.parameters():
        if param.dim() > 1:
            param.data = LAYOUTS[layout](param.data)


def after_three_steps(optim, layout):
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 24, 3), nn.Conv2d(16, 24, 3), nn.Linear(20, 32), nn.Linear(32, 20)]
    model = nn.ModuleList([*layers, nn.Conv1d(3, 5, 7)]).double()
    if layout:
        lay_out(model, layout)
    schedule = ScheduleConfig("constant")
    optimization = Optimization(
        model, OptimConfig(lr=0.01, **optim), schedule, precision="fp32", ema_decay=0.5
    )
    torch.manual_seed(1)
    for _ in range(3):
        optimization.gradients.zero()
        sum((x.sin() * torch.randn(x.shape)).sum() for x in model.parameters()).backward()
        assert all(x.grad.stride() == x.stride() for x in model.parameters())
        norm = optimization.gradients.norm()
        optimization.set_rates()
        optimization.step(0.5, optimization.gradients.touched)
    return model.state_dict(), optimization.average.tensors, norm


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "optim",
    [
        {"name": "adam", "amsgrad": True},
        {"name": "adamw", "weight_decay": 0.1},
        {"name": "madam", "limit_grad_factor": 2.0},
        {"name": "custom", "target": "asr_core.optim.Muon"},
        FUSED,
    ],
    ids=lambda optim: optim.get("target", optim["name"]),
)
def test_the_layout_of_a_weight_changes_neither_its_steps_nor_its_average(optim, layout):
    expected = after_three_steps(optim, None)
    torch.testing.assert_close(after_three_steps(optim, layout), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    "optim",
    [
        {"optim": "adam"},
        {"optim": "madam"},
        {"optim": "custom", "optim__target": "torch.optim.Adam", "+optim.args.fused": True},
    ],
    ids=lambda optim: optim["optim"],
)
def test_a_resume_with_weights_that_are_not_contiguous_is_exact(tmp_path, corpus, optim):
    options = {"train__max_steps": 2, "train__ema_decay": 0.5, "schedule__warmup_steps": 1, **optim}
    reference = Run(tmp_path / "reference", corpus, checkpoint__every_steps=1, **options)
    train_with(reference, model=lay_out)
    assert_identical(train_with(rewound(reference, 1, tmp_path), model=lay_out), reference)
