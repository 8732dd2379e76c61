import copy
import math

import pytest
import torch
from torch import nn

from asr_core.accelerate.optimizer import ReplayedStep
from asr_core.optim.build import OptimConfig
from asr_core.optim.groups import GroupConfig
from asr_core.optim.optimization import Optimization
from asr_core.optim.schedules import ScheduleConfig

DEVICES = [torch.device("cpu"), torch.device("cuda")][: 1 + torch.cuda.is_available()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"name": "adam", "amsgrad": True},
        {"name": "adamw", "weight_decay": 0.1},
        {"name": "madam", "limit_grad_factor": math.inf},
        {"name": "madam", "limit_grad_factor": 1.5, "l2_period": 2},
    ],
)
def test_replayed_steps_equal_plain_ones_and_do_not_depend_on_when_they_began(options, device):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Conv2d(2, 3, 3)).to(device)
    config = OptimConfig(lr=0.02, groups=[GroupConfig("2.*", lr_scale=0.5)], **options)

    def train(begins_at):
        model = copy.deepcopy(first)
        replayed = None
        each = Optimization(model, config, ScheduleConfig(warmup_steps=4), precision="fp32")
        torch.manual_seed(1)
        for step in range(14):
            if step in begins_at:
                replayed = ReplayedStep(each.optimizer, device)
            each.set_rates()
            each.gradients.zero()
            each.gradients.flat.normal_(std=10 if step == 11 else 1)
            each.step(0.5, 0b111100 if step < 5 else 0b111111, replayed)
        return list(model.parameters())

    torch.testing.assert_close(train([0]), train([]), rtol=0, atol=1e-6)
    torch.testing.assert_close(train([0]), train([0, 3, 9, 10]), rtol=0, atol=0)
