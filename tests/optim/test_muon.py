import torch
from torch import nn

from asr_core.optim import Muon

SHAPES = [(48, 16), (16, 40), (16, 40), (20, 4, 2, 2), (30,), (30, 1, 7)]


def stepped(build, shapes, steps=3):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    before = [each.detach().clone() for each in params]
    optimizer = build(params)
    for _ in range(steps):
        for each in params:
            each.grad = torch.randn_like(each)
        optimizer.step()
    return [each.detach() - old for each, old in zip(params, before, strict=True)]


def test_matrices_move_as_with_torchs_muon_but_for_its_bf16():
    found = stepped(lambda x: Muon(x, lr=0.1), SHAPES[:3])
    expected = stepped(
        lambda x: torch.optim.Muon(x, lr=0.1, adjust_lr_fn="match_rms_adamw"), SHAPES[:3]
    )
    assert all((a - b).norm() < 0.03 * b.norm() for a, b in zip(found, expected, strict=True))


def test_a_convolution_is_a_matrix_and_what_is_narrow_gets_adam():
    moves = stepped(lambda x: Muon(x, lr=0.1, weight_decay=0), SHAPES, 1)
    values = torch.linalg.svdvals(moves[3].flatten(1))
    assert values.max() < 2 * values.min()
    found = stepped(lambda x: Muon(x, lr=0.1), SHAPES[4:])
    expected = stepped(lambda x: torch.optim.Adam(x, lr=0.1, betas=(0.9, 0.98)), SHAPES[4:])
    torch.testing.assert_close(found, expected)


def test_a_gradient_of_zero_or_none_moves_nothing():
    params = [nn.Parameter(torch.ones(16, 16)) for _ in range(2)]
    params[0].grad = torch.zeros(16, 16)
    Muon(params, weight_decay=0).step()
    assert all(each.eq(1).all() for each in params)
