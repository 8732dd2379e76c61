"""The allocators: their settings, a real cap, and how much is in use."""

import ctypes
import gc
import logging
import math
import os
import platform
import resource
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from asr_core.errors import Refused, require, require_not_negative
from asr_core.system import processes

log = logging.getLogger(__name__)
MB = 1 << 20
_MARGIN_FRACTION = 0.02
_MIN_MARGIN_MB = 16
_NCCL_RESERVE_MB = 768
_MAX_CONTEXT_MB = 4096  # What is in use beyond this belongs to other processes, which may leave.

# These are parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


@dataclass
class MemoryConfig:
    """How much memory a rank may use, and what it does when there is too little.

    Attributes:
        limit_mb (MB for each rank): A real cap: one number, or a list by rank with `null` for no
            cap. On a GPU it caps what torch's allocator reserves. On a CPU it caps the data segment
            (`RLIMIT_DATA`), which includes Python and its libraries. Loader workers are not capped.
        preflight: Whether a job first tries made-up batches of the worst case, so that a model
            which cannot fit is refused at once.
        wait_seconds (seconds): How long to wait when another program has taken the memory. After
            that the run saves, and exits with status 75.
    """

    limit_mb: Any = None
    preflight: bool = True
    wait_seconds: float = 60.0

    def __post_init__(self) -> None:
        require_not_negative("memory", self, "wait_seconds")
        limits = self.limit_mb if isinstance(self.limit_mb, list) else [self.limit_mb]
        is_valid = all(n is None or (type(n) in (int, float) and 0 < n < 1e12) for n in limits)
        expected = "a number above 0, or a list by rank of such numbers and null"
        require(is_valid, "memory.limit_mb", self.limit_mb, expected)

    def limit_for(self, rank: int, size: int) -> float | None:
        """Return the cap in MB for `rank` of `size` ranks, or None if it has none."""
        limits = self.limit_mb if isinstance(self.limit_mb, list) else [self.limit_mb] * size
        expected = f"one number, or a list of {size}: an entry for each rank"
        require(len(limits) == size, "memory.limit_mb", self.limit_mb, expected)
        limit: float | None = limits[rank]
        return limit


def set_library_defaults() -> None:
    """Set the libraries' allocator and cache variables, unless the user has set them.

    Call this before any tensor work.
    """
    if not {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & set(os.environ):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # less fragmentation
    # oneDNN keeps a kernel for each shape, a thousand by default. Speech hardly ever repeats a
    # shape from one batch to the next, so that would be a leak of hundreds of megabytes.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16")
    # Likewise each thread keeps 10,000 of cuDNN's plans, which take 2 GB of the host's memory.
    os.environ.setdefault("TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT", "256")


class Memory:
    """The memory of this rank, in the measure that the cap limits.

    That is the data segment on a CPU, and what the caching allocator has reserved on a GPU. With
    several `ranks`, the allocator leaves some of the GPU to NCCL, which cannot ask for it back.
    """

    def __init__(self, device: torch.device, limit_mb: float | None, ranks: int = 1) -> None:
        self.device = device
        self.limit_mb = limit_mb
        self._ranks = ranks
        self._gpu_cap_mb = limit_mb or math.inf
        self.remedy = ""  # a sentence for OOM refusals, naming a setting that would help
        self._sampled_mb = 0.0
        self._has_disabled_onednn = False
        self._previous_limits = resource.getrlimit(resource.RLIMIT_DATA)

    @property
    def capacity_mb(self) -> float | None:
        """The size at which allocations fail, or None if the kernel would kill the process."""
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory / MB
            return float(min(total, self.limit_mb or math.inf))
        soft = self._previous_limits[0]
        return self.limit_mb or (None if soft == resource.RLIM_INFINITY else soft / MB)

    @property
    def host_is_uncapped(self) -> bool:
        """False under a CPU's cap, where a spare copy on the host takes what a batch needs."""
        return self.device.type != "cpu" or self.capacity_mb is None

    def describe_limit(self) -> str:
        """Return the limit in words, for an error message."""
        if self.limit_mb is not None:
            return f"memory.limit_mb={self.limit_mb:g}"
        return f"{self.capacity_mb:.0f} MB" if self.capacity_mb else "what the machine has free"

    def apply_cap(self) -> None:
        """Tune the allocator and enforce `limit_mb`. Refuse a cap that is exceeded already."""
        if self.device.type == "cuda":
            self._cap_gpu()
            return
        _tune_malloc(capped=self.capacity_mb is not None)
        if self.capacity_mb is not None:
            _warm_up()
        if self.limit_mb is not None:
            used = self.used_mb()
            if used >= self.limit_mb:
                raise Refused(
                    f"The model cannot fit in memory.limit_mb={self.limit_mb:g}: Python and its "
                    f"libraries alone take {used:.0f} MB. Raise the limit."
                )
            soft = int(self.limit_mb * MB)
            hard = self._previous_limits[1]
            if hard != resource.RLIM_INFINITY:
                soft = min(soft, hard)
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        self._avoid_onednn()

    def _cap_gpu(self) -> None:
        free, total = (each / MB for each in torch.cuda.mem_get_info(self.device))
        if self._ranks > 1:
            context = min(_MAX_CONTEXT_MB, total - free - self.used_mb())
            self._gpu_cap_mb = min(self._gpu_cap_mb, total - context - _NCCL_RESERVE_MB)
        fraction = min(1.0, max(0.0, self._gpu_cap_mb / total))
        torch.cuda.set_per_process_memory_fraction(fraction, self.device)

    def _avoid_onednn(self) -> None:
        """Turn oneDNN off if the host's memory is capped.

        It generates a kernel for each new shape of a convolution, and segfaults if memory runs out
        at some points of that. torch's own convolutions raise an error, and the batch is retried.
        """
        if not self.host_is_uncapped and torch.backends.mkldnn.enabled:
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            self._has_disabled_onednn = True
            log.info("oneDNN is off, since under a cap its convolutions can crash.")

    def lift_cap(self) -> None:
        """Lift a CPU's cap once the work is over, so that reporting cannot run out of memory."""
        if self.device.type == "cpu":
            processes.lift_memory_cap()

    def close(self) -> None:
        """Restore the limit that the process had before, and oneDNN if the cap turned it off."""
        resource.setrlimit(resource.RLIMIT_DATA, self._previous_limits)
        if self._has_disabled_onednn:
            torch.backends.mkldnn.enabled = True  # type: ignore[assignment]

    def used_mb(self) -> float:
        """Return the memory in use, in MB."""
        if self.device.type == "cuda":
            return torch.cuda.memory_reserved(self.device) / MB
        with open("/proc/self/status", "rb", buffering=0) as file:
            status = file.read()
        return int(status.partition(b"VmData:")[2].split(maxsplit=1)[0]) / 1024

    def allocate_margin(self) -> Tensor:
        """Return a block to hold during a trial, so that what passes has memory to spare later."""
        return torch.empty(self._margin_bytes, dtype=torch.uint8, device=self.device)

    def had_margin(self, utterances: int) -> bool:
        """Return whether one of the `utterances` that have just run on a GPU leaves the margin.

        Reading the allocator's counters costs nothing, whereas really taking gigabytes and giving
        them back makes it map and unmap memory, which waits for the GPU.
        """
        allocated = torch.cuda.memory_allocated(self.device)
        activations = torch.cuda.max_memory_allocated(self.device) - allocated
        reachable = torch.cuda.mem_get_info(self.device)[0] + self.used_mb() * MB
        free = min(reachable, self._gpu_cap_mb * MB) - allocated
        return free - activations / utterances >= self._margin_bytes

    @property
    def _margin_bytes(self) -> int:
        capacity = self.capacity_mb
        return int(max(_MIN_MARGIN_MB, _MARGIN_FRACTION * capacity) * MB) if capacity else 0

    def sample(self) -> None:
        """Count the present use towards the peak. A GPU's allocator tracks its own peak."""
        if self.device.type == "cpu":
            self._sampled_mb = max(self._sampled_mb, self.used_mb())

    def take_peak_mb(self) -> float:
        """Return the peak use in MB since the last call."""
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(self.device) / MB
            torch.cuda.reset_peak_memory_stats(self.device)
            return peak
        peak = max(self._sampled_mb, self.used_mb())
        self._sampled_mb = 0.0
        return peak

    def release(self) -> None:
        """Free what a failed attempt has left.

        Call this outside the `except` block, whose traceback holds on to the activations.
        """
        if self.device.type == "cpu":
            # A failed backward pass leaves its other branches and their activations in autograd's
            # queue. Only the next pass clears that, but there may be no room to get so far.
            torch.ones((), requires_grad=True).backward()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def _tune_malloc(*, capped: bool) -> None:
    if platform.libc_ver()[0] != "glibc" or any(key.startswith("MALLOC_") for key in os.environ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    if capped:  # Return large blocks at once: what fits must not depend on holes in the heap.
        mallopt(_M_MMAP_MAX, 1 << 16)
        mallopt(_M_MMAP_THRESHOLD, MB // 32)
        mallopt(_M_TRIM_THRESHOLD, 8 * MB)
    else:  # Keep them: faulting fresh pages in for every activation is slow.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def _warm_up() -> None:
    """Start threads and finish lazy imports. Under a cap these abort, or fail half-way."""
    x = torch.ones(512, 512, requires_grad=True)
    torch.utils.checkpoint.checkpoint(torch.mm, x, x, use_reentrant=False).exp().sum().backward()
    torch.optim.Adam([x], fused=True).step()
