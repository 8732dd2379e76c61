import copy
import json
import math
import random
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_core.optim import Madam
from asr_core.optim.build import OptimConfig, build_optimizer
from asr_core.optim.shrinkage import _multiply_by_grams, spare_sizes
from tests.operations import Operations
from tests.support import FIXTURES, load_recipe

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
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer = Madam(params, **options)
        optimizer.load_state_dict(saved)


def test_a_group_without_gradients_is_skipped():
    idle = torch.ones(2, 2)
    active = torch.ones(2, 2)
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
    optimizer = Madam([param])
    other = Madam([param])
    for _ in range(19):
        step(optimizer, param, math.inf)
    step(other, param, math.inf)  # the count belongs to one optimizer
    other.load_state_dict(optimizer.state_dict())
    with pytest.raises(FloatingPointError, match="diverged"):
        step(other, param, math.inf)


def test_gradients_and_pythons_generator_are_left_alone():
    param = torch.ones(2, 2)
    optimizer = Madam([param])
    before = random.getstate()
    for gradient in (1.0, 100.0):
        step(optimizer, param, gradient)
    assert param.grad.eq(100).all() and random.getstate() == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_large_kernel_does_not_overflow(dtype):
    torch.manual_seed(0)
    start = torch.randn(64, 64, 3, 3) / 20
    gradient = torch.randn(64, 64, 3, 3)
    param = start.to(dtype).clone()
    exact = start.double()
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


@pytest.mark.parametrize(
    "shape", [(600, 515), (257, 300), (260, 30, 9), (3, 40, 2, 3), (300, 2, 3), (5,)]
)
def test_large_tensors_are_multiplied_by_the_plain_gram_matrices(shape):
    x, z = (torch.randn(2, *shape, dtype=torch.float64) for _ in range(2))
    expected = x.clone()
    for row in range(2):
        for axis in range(len(shape)):
            unfolded = z[row].movedim(axis, 0).reshape(shape[axis], -1)
            product = expected[row].movedim(axis, -1) @ (unfolded @ unfolded.T)
            expected[row] = product.movedim(-1, axis)
    spares = [x.new_empty(2 * size) for size in spare_sizes(shape)]
    torch.testing.assert_close(_multiply_by_grams(x, z, spares), expected)


SHAPES = [(), (3,), (0, 2), (1, 1), (4, 3), (3, 4), (1, 5), (4, 1, 3), (2, 3, 2, 2)]


@given(st.lists(st.sampled_from(SHAPES), min_size=1, max_size=4), st.integers(1, 3), st.integers())
def test_a_tensor_moves_in_a_stack_as_it_does_alone(shapes, period, seed):
    """Also where others of its stack have no gradient, or have made fewer steps."""
    draw = random.Random(seed)
    options = {"l2_period": period, "limit_grad_factor": math.inf}
    torch.manual_seed(draw.getrandbits(32))
    params = [torch.randn(shape, dtype=torch.float64) for shape in shapes * 4]
    twins = [param.clone() for param in params]
    together = Madam(params, 0.1, **options)
    alone = [Madam([x], 0.1, **options) for x in twins]
    for _ in range(6):
        for param, twin in zip(params, twins, strict=True):
            param.grad = twin.grad = torch.randn_like(param) if draw.random() < 0.7 else None
        for optimizer in (together, *alone):
            optimizer.step()
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-11)
    for param, twin, optimizer in zip(params, twins, alone, strict=True):
        torch.testing.assert_close(together.state.get(param), optimizer.state.get(twin))


def replace_entries(optimizer):
    for state in optimizer.state.values():
        state.update({name: entry.clone() for name, entry in state.items()})
    return optimizer


@pytest.mark.parametrize("edit", [replace_entries, copy.deepcopy])
def test_state_that_is_replaced_or_copied_goes_on(edit):
    results = []
    for change in (edit, lambda optimizer: optimizer):
        torch.manual_seed(0)
        optimizer = Madam([torch.randn(3, 2) for _ in range(3)], lr=0.1)
        for _ in range(3):
            for param in optimizer.param_groups[0]["params"]:
                param.grad = torch.randn_like(param)
            optimizer.step()
            optimizer = change(optimizer)
        results.append((optimizer.param_groups[0]["params"], optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_state_that_is_thrown_away_starts_afresh():
    param = torch.ones(2, 2)
    optimizer = Madam([param])
    step(optimizer, param, 1.0)
    optimizer.state = defaultdict(dict)
    step(optimizer, param, 1.0)
    assert optimizer.state[param]["step"] == 1


def test_a_step_on_the_full_conformer_is_few_operations_in_memory_that_it_has():
    recipe = load_recipe("librispeech")
    model = recipe.build_model(recipe.ModelConfig(), 80, 5000)
    optimizer = build_optimizer(model, OptimConfig("madam", limit_grad_factor=2))
    for param in model.parameters():
        param.grad = param.detach()
    with Operations(skipped=[torch.ops.aten.bmm.out]) as operations:
        optimizer.step()
    assert 100 < operations.counts.total() <= 1000
    assert 0 < operations.largest_allocation < 10_000
    assert "aten._local_scalar_dense.default" not in operations.counts
    (scratch,) = optimizer._stacks._scratch.values()
    assert scratch.numel() <= sum(map(torch.numel, model.parameters())) / 3
