import copy
import json
import math
import random

import pytest
import torch

from asr_core.optim import Madam
from asr_core.optim.shrinkage import _along_each_axis
from tests.support import FIXTURES

CASES = json.loads((FIXTURES / "madam_vectors.json").read_text())["cases"]


def step(optimizer, param, gradient):
    param.grad = torch.as_tensor(gradient, dtype=param.dtype).expand_as(param).clone()
    optimizer.step()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-6)])
def test_matches_the_reference_vectors_across_reloads(case, dtype, tolerance):
    def tensors(rows):
        return [
            row and torch.tensor([float(x) for x in row], dtype=dtype).view(shape)
            for row, shape in zip(rows, case["shapes"], strict=True)
        ]

    params = tensors(case["init"])
    options = case["hyper"] | {"limit_grad_factor": float(case["hyper"]["limit_grad_factor"])}
    optimizer = Madam(params, **options)
    for each in case["steps"]:
        for param, gradient in zip(params, tensors(each["grads"]), strict=True):
            param.grad = gradient
        optimizer.param_groups[0]["lr"] = each.get("lr", options["lr"])
        optimizer.step()
        torch.testing.assert_close(params, tensors(each["params"]), rtol=0, atol=tolerance)
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), Madam(params, **options)
        optimizer.load_state_dict(saved)


def test_a_group_without_gradients_is_skipped():
    idle, active = torch.ones(2, 2), torch.ones(2, 2)
    step(Madam([{"params": [idle]}, {"params": [active]}]), active, 1.0)
    assert idle.eq(1).all() and active.lt(1).all()


def test_a_zero_first_gradient_does_not_stop_learning():
    param = torch.ones(3)
    optimizer = Madam([param], lr=0.1)
    for gradient in (0.0, 1.0, 1.0):
        step(optimizer, param, gradient)
    assert param.lt(0.9).all()


def test_without_the_limiter_a_nan_gradient_is_skipped():
    param = torch.ones(2, 2)
    step(Madam([param], limit_grad_factor=math.inf), param, math.nan)
    assert param.eq(1).all()


def test_the_twentieth_non_finite_step_is_fatal_and_the_count_is_saved():
    param = torch.ones(2)
    optimizer, other = Madam([param]), Madam([param])
    for _ in range(19):
        step(optimizer, param, math.inf)
    step(other, param, math.inf)  # the count belongs to one optimizer
    other.load_state_dict(optimizer.state_dict())
    with pytest.raises(FloatingPointError, match="diverged"):
        step(other, param, math.inf)


def test_gradients_and_pythons_generator_are_left_alone():
    param = torch.ones(2, 2)
    optimizer, before = Madam([param]), random.getstate()
    for gradient in (1.0, 100.0):
        step(optimizer, param, gradient)
    assert param.grad.eq(100).all() and random.getstate() == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_large_kernel_does_not_overflow(dtype):
    torch.manual_seed(0)
    start, gradient = torch.randn(64, 64, 3, 3) / 20, torch.randn(64, 64, 3, 3)
    param, exact = start.to(dtype).clone(), start.double()
    for each in (param, exact):
        step(Madam([each], lr=0.01), each, gradient)
    torch.testing.assert_close(param.double(), exact, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "option",
    [
        {"min_target_rms": 0},
        {"lr": -1},
        {"betas": (1, 0.9)},
        {"limit_grad_factor": 1},
        {"grad_norm_buffer_size": 1},
        {"l2_period": 0},
        {"eps": -1},
    ],
)
def test_options_out_of_range_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Madam([torch.ones(1)], **option)


def test_sparse_gradients_are_an_error():
    param = torch.ones(2, 2)
    param.grad = torch.ones(2, 2).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        Madam([param]).step()


@pytest.mark.parametrize("shape", [(600, 515), (257, 300), (260, 30, 9)])
def test_large_tensors_are_multiplied_by_the_plain_gram_matrices(shape):
    x, z = (torch.randn(shape, dtype=torch.float64) for _ in range(2))
    expected = x
    for axis in range(x.dim()):
        unfolded = z.movedim(axis, 0).flatten(1)
        expected = (expected.movedim(axis, -1) @ (unfolded @ unfolded.T)).movedim(-1, axis)
    torch.testing.assert_close(_along_each_axis(x, z), expected)
