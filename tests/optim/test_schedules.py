import json

import pytest

from asr_core.optim.schedules import ScheduleConfig, learning_rate
from tests.support import FIXTURES

SCHEDULES = json.loads((FIXTURES / "madam_vectors.json").read_text())["schedules"]


@pytest.mark.parametrize("case", SCHEDULES, ids=lambda case: case["name"])
def test_matches_the_reference_points(case):
    options = dict(case["args"])
    peak = options.pop("max_lrate", 1.0)
    warmup = options.pop("warm_step")
    config = ScheduleConfig(case["name"], warmup, **options)
    for step, epoch, rate in case["points"]:
        assert learning_rate(config, peak, step, epoch) == pytest.approx(rate, rel=1e-12)


def test_three_passes_can_count_as_one_epoch():
    config = ScheduleConfig("gloam", 10, epoch_length=3)
    rates = [learning_rate(config, 1, 10, epoch) for epoch in range(7)]
    assert rates == pytest.approx([1, 1, 1, 0.85, 0.85, 0.85, 0.85**2])


def test_epoch_decay_has_no_warm_up():
    config = ScheduleConfig("epoch_decay", decay_per_epoch=0.75, first_decay_epoch=3)
    assert [learning_rate(config, 1, 1, epoch) for epoch in range(5)] == [1, 1, 1, 0.75, 0.75**2]


def test_tri_stage_rises_holds_decays_and_stays():
    config = ScheduleConfig("tri_stage", 10, hold_steps=10, decay_steps=20, final_scale=0.04)
    rates = [learning_rate(config, 2, step, 0) for step in (5, 10, 20, 30, 40, 99)]
    assert rates == pytest.approx([1.01, 2, 2, 0.4, 0.08, 0.08])


def test_cosine_rises_falls_and_stays():
    config = ScheduleConfig("cosine", 10, decay_steps=30, final_scale=0)
    rates = [learning_rate(config, 2, step, 0) for step in (5, 10, 20, 25, 40, 99)]
    assert rates == pytest.approx([1, 2, 1.5, 1, 0, 0])
    config.final_scale = 0.1
    assert [learning_rate(config, 2, step, 0) for step in (25, 99)] == pytest.approx([1.1, 0.2])


def test_linear_rises_falls_and_stays():
    config = ScheduleConfig("linear", 10, decay_steps=40, final_scale=0)
    rates = [learning_rate(config, 2, step, 0) for step in (5, 10, 20, 50, 99)]
    assert rates == pytest.approx([1, 2, 1.5, 0, 0])
