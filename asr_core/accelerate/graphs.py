"""Capturing work once and replaying it on new data: as a CUDA graph, or its like on a CPU.

A replay runs no Python. It reads the tensors that the work has read, wherever they were then.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from asr_core.accelerate.cpu_graphs import CpuGraphs

Work = Callable[[], Sequence[Tensor]]


class Recorder(Protocol):
    """A maker of graphs that share memory, and so must be replayed in the order of capture."""

    def warm_up(self, work: Callable[[], object]) -> None:
        """Run `work`, which must change nothing, so that all its compiling and set-up is done."""

    def capture(self, work: Work) -> Work:
        """Do `work` once, and return its replay, whose results are valid until the next."""


def make_recorder(device: torch.device) -> Recorder:
    """Return a new recorder for `device`."""
    return _CudaGraphs(device) if device.type == "cuda" else CpuGraphs()


class _CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._stream = _side_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], object]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work()
                with _forbid_sync():  # A sync would break a capture beyond repair.
                    work()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with self._capturing(graph):
            results = [each.detach() for each in work()]

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return results

        replay()
        return replay

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        before = torch.cuda.current_stream()
        try:
            with ExitStack() as capture:
                # The loader's thread and NCCL's go on using the GPU meanwhile.
                mode = "thread_local"
                capture.enter_context(
                    torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode=mode)
                )
                try:
                    yield
                except Exception:
                    with suppress(RuntimeError):  # This would hide the error that it follows from.
                        capture.close()
                    raise
        finally:
            # torch stays on the side stream if a capture fails to begin or to end.
            torch.cuda.set_stream(before)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _forbid_sync() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
