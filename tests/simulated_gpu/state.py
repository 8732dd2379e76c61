"""The simulated GPU's memory, its counts, and the way between its tensors and the host's."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_HOST = torch.device("cpu")
_alias = torch.ops.aten.alias.default.redispatch
_point_at = torch.ops.aten.set_.source_Storage_storage_offset.redispatch


@dataclass
class Counts:
    """What the host has asked of the GPU, by operation."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


@dataclass
class Gpu:
    """The GPU of this process. All its `cuda:N` share one memory."""

    total_bytes: int = 80 << 30
    outside_bytes: int = 0  # what CUDA's context, NCCL and other processes hold
    fraction: float = 1.0
    used_bytes: int = 0
    peak_bytes: int = 0
    is_blocked: bool = False  # by a collective that waits for a lost rank
    counts: Counts = field(default_factory=Counts)
    generator: torch.Generator = field(default_factory=torch.Generator)

    @property
    def free_bytes(self):
        return self.total_bytes - self.outside_bytes - self.used_bytes

    def allocate(self, size):
        if size > min(self.free_bytes, self.fraction * self.total_bytes - self.used_bytes):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} B.")
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def free(self, size):
        self.used_bytes -= size

    def launch(self, name):
        self.counts.launches[name] += 1

    def wait(self, name, times=1):
        if times:
            assert not self.is_blocked, f"{name} would wait for ever behind NCCL's kernel."
            self.counts.waits[name] += times


gpu = Gpu()


@contextmanager
def counting():
    """Yield `Counts` that have the launches and waits of the block alone."""
    before = gpu.counts
    gpu.counts = Counts()
    try:
        yield gpu.counts
    finally:
        gpu.counts = before


class _Stub(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)


class _Allocation:
    """Counts `size` bytes as used for as long as it lives."""

    size = 0

    def __init__(self, size):
        gpu.allocate(size)
        self.size = size

    def __del__(self):
        gpu.free(self.size)


@cache
def _make_stub(dtype, device):
    """Only a subclass can be made on a missing device. An alias of it is a plain tensor."""
    return Tensor._make_wrapper_subclass(_Stub, (0,), dtype=dtype, device=device)


def on_host(tensor):
    """Return the same memory as a CPU tensor, which costs no wait."""
    if not tensor.is_cuda:
        return tensor
    empty = torch.empty(0, dtype=tensor.dtype, device=_HOST)
    storage = tensor.untyped_storage().host
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(device, tensor, into=None):
    """Return the memory of the CPU `tensor` as a new tensor on `device`, or as `into`."""
    host = tensor.untyped_storage()
    size = host.nbytes()
    allocation = _Allocation(size)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, size)
    storage.host = host
    storage.allocation = allocation
    if into is None:
        into = _alias(ON_CPU, _make_stub(tensor.dtype, device))
    return _point_at(ON_CPU, into, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
