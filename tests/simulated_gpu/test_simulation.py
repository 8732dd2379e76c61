"""The simulated GPU finds what a CPU passes. Without that, the tests on it would guard nothing."""

import pytest
import torch

from tests.simulated_gpu.state import counting, gpu


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: x + x.to("cuda:1"), "same device"),
        (lambda x: x.numpy(), "cuda:0 device"),
        (lambda x: x.uniform_(generator=torch.Generator()), "generator"),
        (lambda x: x.long() @ x.long(), "not implemented"),
    ],
)
def test_it_refuses_what_a_gpu_does(fault, words):
    with pytest.raises((RuntimeError, TypeError), match=words):
        fault(torch.ones(3, device="cuda:0"))


def test_it_counts_launches_and_waits():
    x = torch.ones(3, device="cuda")
    with counting() as counts:
        y = (x.view(1, 3) + 1).to("cpu", non_blocking=True)
        assert not counts.waits and counts.launches == {"add": 1, "copy_": 1}
        assert (float(x[0]), x.tolist(), len(x[x > 0])) == (1, [1, 1, 1], 3)
    assert counts.waits.total() == 3 and y.tolist() == [[2, 2, 2]]


def test_it_runs_out_of_memory_until_some_is_freed(monkeypatch):
    monkeypatch.setattr(gpu, "total_bytes", gpu.used_bytes + 6000)
    held = torch.ones(1000, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1000, device="cuda")
    del held
    assert torch.ones(1000, device="cuda").is_cuda
