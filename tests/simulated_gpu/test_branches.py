"""Branches that only a GPU takes, and that a real one would not show to be wrong at once."""

import logging
import os
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from asr_core.accelerate import graphs
from asr_core.distributed.config import DistributedConfig
from asr_core.distributed.group import Group
from asr_core.distributed.loss import PeerLost
from asr_core.distributed.native import CallThread
from asr_core.kernels import transducer
from asr_core.kernels.gpu import transducer as kernel
from asr_core.losses.pruned import Grid
from asr_core.optim import Madam
from asr_core.run.memory import MB, Memory
from tests.simulated_gpu.state import counting, gpu
from tests.support import Run

DEVICE = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("ranks", "outside_mb", "limit_mb", "allowed_mb"),
    [(1, 900, None, 16_000), (2, 900, None, 14_332), (2, 9000, None, 11_136), (2, 900, 5000, 5000)],
)
def test_several_ranks_leave_room_for_nccl(monkeypatch, ranks, outside_mb, limit_mb, allowed_mb):
    monkeypatch.setattr(gpu, "total_bytes", 16_000 * MB)
    monkeypatch.setattr(gpu, "outside_bytes", outside_mb * MB)
    monkeypatch.setattr(gpu, "fraction", 1.0)
    Memory(DEVICE, limit_mb, ranks).apply_cap()
    assert gpu.fraction * 16_000 == pytest.approx(allowed_mb)


@pytest.mark.parametrize(("precision", "expected"), [("bf16", True), ("fp32", False)])
def test_only_the_optimizer_of_a_half_precision_run_uses_tf32(
    tmp_path, corpus, monkeypatch, precision, expected
):
    seen = []
    monkeypatch.setattr(Madam, "step", lambda _: seen.append(torch.backends.cuda.matmul.allow_tf32))
    monkeypatch.delenv("TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT", raising=False)
    options = {"optim": "madam", "train__max_steps": 1, "memory__preflight": False}
    Run(tmp_path, corpus, device="cuda", precision=precision, **options).here()
    assert seen == [expected] and not torch.backends.cuda.matmul.allow_tf32
    assert os.environ["TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT"] == "256"


def test_the_wait_for_a_sum_counts_as_waiting_for_the_other_ranks(monkeypatch):
    def query(stream):
        raise RuntimeError(f"NCCL communicator was aborted, with is_waiting={group.is_waiting}")

    group = Group(DistributedConfig(), "cuda")
    group.size = 2
    monkeypatch.setattr(dist, "all_reduce", lambda piece: None)  # as NCCL, which only queues it
    monkeypatch.setattr(torch.cuda.Stream, "query", query)
    group._thread = CallThread(lambda: None)
    with closing(group._thread), pytest.raises(PeerLost, match="is_waiting=True"):
        group.sum_(torch.zeros(4, device=DEVICE))


def _off_by_a_little(*arguments, width, walk=kernel.walk):
    alpha, beta = walk(*arguments, width)
    return alpha, beta + 0.01


def _without_a_compiler(*arguments, width):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("walk", "said"),
    [(kernel.walk, ""), (_off_by_a_little, "differs"), (_without_a_compiler, "find C compiler")],
)
def test_the_transducers_kernel_is_used_only_if_it_matches(monkeypatch, caplog, walk, said):
    def totals(device):
        arcs = -torch.rand(2, 2, 4, 70, generator=torch.Generator().manual_seed(1))
        tokens = torch.ones(2, 3, dtype=torch.int64, device=device)
        grid = Grid.from_tokens(tokens, torch.tensor([3, 2]), torch.tensor([70, 9]), 70)
        return grid.sum_paths(transducer.Arcs(*arcs.to(device)), grid.inside)[0].cpu()

    monkeypatch.setattr(kernel, "walk", walk)
    transducer.choose_walk.cache_clear()
    try:
        with caplog.at_level(logging.WARNING):
            totals(DEVICE)
        with counting() as counts:
            torch.testing.assert_close(totals(DEVICE), totals("cpu"))
    finally:
        transducer.choose_walk.cache_clear()
    assert counts.launches["_walk"] == (0 if said else 1)
    assert len(caplog.messages) == (1 if said else 0) and said in caplog.text


class BrokenGraph:
    """A capture that an error has invalidated, in the words of CUDA."""

    def capture_begin(self, *args, **options):
        pass

    def capture_end(self):
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


@pytest.mark.parametrize(
    ("work", "words"),
    [(lambda: [torch.empty(1 << 20, device=DEVICE)], "out of memory"), (list, "during capture")],
)
def test_a_failed_capture_keeps_its_cause_and_restores_the_stream(monkeypatch, work, words):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", BrokenGraph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(gpu, "fraction", 0.0)
    before = torch.cuda.current_stream()
    with pytest.raises(RuntimeError, match=words):
        graphs.make_recorder(DEVICE).capture(work)
    assert torch.cuda.current_stream() is before
