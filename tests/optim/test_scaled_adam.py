"""ScaledAdam and Eden. tests/models/zipformer/test_reference.py compares them with icefall's."""

import copy
import math

import pytest
import torch
from torch import nn

from asr_core.optim import ScaledAdam, scaled_adam
from asr_core.optim.build import OptimConfig, build_optimizer
from asr_core.optim.schedules import ScheduleConfig, learning_rate

SHAPES = [(), (1, 1), (7,), (3, 4), (4, 3), (2, 3, 2), (0, 2)]


def make_params(scale=0.3):
    torch.manual_seed(0)
    return [nn.Parameter(scale * torch.randn(shape, dtype=torch.float64)) for shape in SHAPES]


def give_gradients(params, step, size=1.0):
    torch.manual_seed(step)
    for param in params:
        param.grad = size * torch.randn_like(param) * (1 + 30 * (step % 7 == 6))


def train(optimizer, params, steps):
    for step in steps:
        give_gradients(params, step)
        optimizer.step()
    return params


def test_a_step_is_in_proportion_to_a_tensors_size_and_not_to_its_gradients():
    small, large = make_params(0.01)[2:], make_params(0.5)[2:]
    for params, size in ((small, 1e3), (large, 1.0)):
        optimizer = ScaledAdam(params, eps=1e-20)
        for step in range(14):
            give_gradients(params, step, size)
            optimizer.step()
    torch.testing.assert_close([50 * x for x in small], large)
    assert not large[0].allclose(make_params(0.5)[2], rtol=0.01)


def test_it_resumes_exactly_and_its_batches_change_nothing(monkeypatch):
    whole = make_params()
    train(ScaledAdam(whole), whole, range(25))
    monkeypatch.setattr(scaled_adam, "_BATCH_ELEMENTS", 5)
    params = make_params()
    first = ScaledAdam(params)
    train(first, params, range(14))
    second = ScaledAdam(params)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    torch.testing.assert_close(train(second, params, range(14, 25)), whole, rtol=0, atol=0)


def test_shards_that_pool_their_norms_take_the_same_steps():
    whole = make_params()
    train(ScaledAdam(whole), whole, range(25))
    params = make_params()
    shards = [ScaledAdam(params) for _ in range(3)]
    for optimizer, local in zip(shards, (params[:3], params[3:], []), strict=True):
        optimizer.allocate(set(local))
    for step in range(25):
        give_gradients(params, step)
        sums = [optimizer.shard_sums() for optimizer in shards]
        for optimizer in shards:
            optimizer.set_pooled_sums(sums)
            optimizer.step()
    torch.testing.assert_close(params, whole, rtol=1e-12, atol=0)


def test_a_spike_is_clipped_to_a_multiple_of_the_median():
    moves = []
    for spike, scale in ((4.0, 2.0), (1e6, 2.0), (1e6, None)):
        param = nn.Parameter(torch.ones(1))
        optimizer = ScaledAdam([param], lr=1e-3, clipping_scale=scale)
        for gradient in [1.0, -1.0] * 6 + [spike]:
            param.grad = torch.tensor([gradient])
            optimizer.step()
        moves.append(param.item())
    assert moves[0] == pytest.approx(moves[1], abs=1e-7) != moves[2]


def test_a_gradient_that_is_not_finite_counts_as_zeros_until_most_are():
    params = make_params()
    optimizer = ScaledAdam(params)
    give_gradients(params, 0)
    params[2].grad[0] = math.nan
    for _ in range(10):
        optimizer.step()
    torch.testing.assert_close(params, make_params())
    assert all(x.isfinite().all() for state in optimizer.state.values() for x in state.values())
    with pytest.raises(FloatingPointError):
        optimizer.step()


def test_large_pretrained_weights_stay_large_and_frozen_ones_stay_still():
    params = make_params(scale=40)
    before = copy.deepcopy(params)
    optimizer = ScaledAdam(params, lr=1e-3)
    train(optimizer, params, range(12))
    torch.testing.assert_close(params, before, rtol=0, atol=0.5)
    frozen = params[3].requires_grad_(False).clone()
    params[3].grad = None
    optimizer.step()
    assert params[3].equal(frozen)


def test_with_the_default_settings_a_tensor_that_starts_at_zero_learns():
    layer = nn.Linear(4, 4, bias=False)
    nn.init.zeros_(layer.weight)
    optimizer = build_optimizer(layer, OptimConfig("scaled_adam", lr=0.045))
    for _ in range(40):
        layer.weight.grad = -torch.ones(4, 4)
        optimizer.step()
    assert layer.weight.min() > 0.01


def test_eden_warms_up_and_falls_with_steps_and_with_finished_epochs():
    eden = ScheduleConfig("eden", 500, initial_scale=0.1)
    rates = [learning_rate(eden, 1.0, step, 99) for step in (250, 3000, 3001, 150_000)]
    assert rates == pytest.approx([0.54985, 0.96357, 0.94483, 0.05965], abs=1e-5)
