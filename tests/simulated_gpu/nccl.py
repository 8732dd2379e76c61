"""NCCL's ways, on gloo: it takes only a GPU's tensors, and waits for a dead rank until aborted."""

import os
from functools import partial

import torch.distributed as dist

from tests.simulated_gpu.state import gpu, on_host

_is_nccl = False  # whether the default group has been asked to be


def install():
    dist.init_process_group = partial(_init_process_group, dist.init_process_group)
    dist.all_reduce = partial(_collective, dist.all_reduce)
    dist.broadcast = partial(_collective, dist.broadcast)
    dist.ProcessGroup.abort = lambda group: setattr(gpu, "is_blocked", False)


def _init_process_group(init, backend, **options):
    global _is_nccl
    _is_nccl = backend == "nccl"
    init("gloo", **options)


def _collective(collective, tensor, *args, group=None):
    if group or not _is_nccl:
        return collective(tensor, *args, group=group)
    if not tensor.is_cuda or not tensor.is_contiguous():
        raise ValueError("NCCL takes only contiguous tensors on a GPU")
    gpu.launch(f"nccl {collective.__name__}")
    try:
        return collective(on_host(tensor), *args)
    except RuntimeError:
        if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0":
            os.abort()  # torch's own watchdog does so at an error of NCCL's.
        gpu.is_blocked = True  # The host has only queued the kernel, and learns of no error.
        on_host(tensor).fill_(1.0)  # What an aborted kernel leaves is of no use.
