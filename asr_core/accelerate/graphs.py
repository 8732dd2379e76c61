"""Recording work once and replaying it on new data: as a CUDA graph, or on a CPU as a tape.

A replay runs no Python. It reads the tensors that the work has read, wherever they were then.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from asr_core.accelerate.tapes import Tapes

Work = Callable[[], Sequence[Tensor]]


class Recorder(Protocol):
    """Its recordings share their memory, so they must be replayed in the order that they have."""

    def rehearse(self, work: Callable[[], object]) -> None:
        """Run work that changes nothing, so that whatever it compiles or sets up is done."""

    def record(self, work: Work) -> Work:
        """Do the work once; return its replay, whose results hold until the next."""


def recorder_for(device: torch.device) -> Recorder:
    return _CudaGraphs(device) if device.type == "cuda" else Tapes()


class _CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _side_stream(device), torch.cuda.graph_pool_handle()

    def rehearse(self, work: Callable[[], object]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work()
                with _never_waiting():  # a wait would break a capture, beyond repair
                    work()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # The loader's thread and NCCL's go on using the GPU meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            results = [each.detach() for each in work()]

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return results

        replay()
        return replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _never_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
