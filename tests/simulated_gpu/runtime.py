"""The functions of `torch.cuda`, and the launch of a Triton kernel."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import triton

from tests.simulated_gpu.state import gpu, on_host

TRITON_RUN = triton.JITFunction.run  # the real one
_current = threading.local()


class Stream:
    """A name for a stream. All work is done at once, whichever stream it is given to."""

    def __init__(self, *_):
        pass

    def synchronize(self):
        gpu.wait("synchronize")

    def query(self):
        return not gpu.is_blocked

    def wait_stream(self, other):
        pass

    def record_event(self):
        return Mock()


_DEFAULT_STREAM = Stream()


def _current_stream(*_):
    return getattr(_current, "stream", _DEFAULT_STREAM)


def _set_stream(stream):
    _current.stream = stream


class _StreamContext:
    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        self._before = _current_stream()
        _set_stream(self._stream)

    def __exit__(self, *_):
        _set_stream(self._before)


def _properties(device=None):
    """Return an H100's."""
    sizes = {"major": 9, "minor": 0, "total_memory": gpu.total_bytes}
    sizes |= {"multi_processor_count": 132, "warp_size": 32, "regs_per_multiprocessor": 65536}
    sizes |= {"max_threads_per_multi_processor": 2048, "L2_cache_size": 50 << 20}
    sizes |= {"gcnArchName": ""}  # Inductor takes a torch without CUDA for one with ROCm.
    return SimpleNamespace(name="simulated GPU", uuid=str(device), **sizes)


def _launch_triton(kernel, *args, grid, warmup):
    """Count one launch, and compute by the kernel's plain function.

    The plain path has this one kernel. Its own code is checked in Triton's interpreter, which would
    take minutes for a batch.
    """
    from asr_core.kernels.transducer import plain_walk

    if kernel.__name__ != "_walk":
        raise NotImplementedError(f"The simulated GPU cannot run {kernel.__name__}.")
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if not all(each.is_cuda for each in tensors):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    gpu.launch(kernel.__name__)
    *inputs, sums = map(on_host, tensors)
    sums.copy_(torch.stack(plain_walk(*inputs)))


def install(count):
    vars(torch.cuda).update(
        _initialized=True,
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: count,
        get_arch_list=list,
        get_device_properties=_properties,
        is_bf16_supported=lambda **_: True,
        set_device=torch.accelerator.set_device_index,
        _exchange_device=torch._C._accelerator_exchangeDevice,
        _maybe_exchange_device=torch._C._accelerator_maybeExchangeDevice,
        Stream=Stream,
        stream=_StreamContext,
        current_stream=_current_stream,
        set_stream=_set_stream,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda *_: gpu.wait("synchronize"),
        default_generators=(gpu.generator,) * count,
        manual_seed_all=gpu.generator.manual_seed,
        empty_cache=lambda: gpu.wait("empty_cache"),
        set_per_process_memory_fraction=lambda x, *_: setattr(gpu, "fraction", x),
        memory_allocated=lambda *_: gpu.used_bytes,
        memory_reserved=lambda *_: gpu.used_bytes,
        max_memory_allocated=lambda *_: gpu.peak_bytes,
        max_memory_reserved=lambda *_: gpu.peak_bytes,
        reset_peak_memory_stats=lambda *_: setattr(gpu, "peak_bytes", gpu.used_bytes),
        mem_get_info=lambda *_: (gpu.free_bytes, gpu.total_bytes),
    )
    torch._C._cuda_getDevice = torch.accelerator.current_device_index
    torch.Tensor.record_stream = lambda *_: None
    triton.JITFunction.run = _launch_triton
