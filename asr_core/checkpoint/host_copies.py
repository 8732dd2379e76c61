"""Bringing many tensors from a GPU to the host with few waits.

Each plain copy makes the host wait for the GPU, and a checkpoint has thousands of tensors. So they
are queued into one pinned buffer, and the host waits once for each time that it is full.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_BUFFER_BYTES = 1 << 28
_ALIGNMENT = 16  # bytes, which suits every type


def copy_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies of `tensors` on the CPU."""
    pairs = zip(tensors, view_on_host(tensors.values()), strict=True)
    return {name: view.clone(memory_format=torch.contiguous_format) for name, view in pairs}


def view_on_host(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the values of `tensors` on the CPU, in order. Each is valid until the next is drawn."""
    tensors = [tensor.detach() for tensor in tensors]
    on_gpu = [tensor for tensor in tensors if _fits_buffer(tensor)]
    size = min(_BUFFER_BYTES, sum(map(_padded_bytes, on_gpu)))
    buffer = torch.empty(size, dtype=torch.uint8, pin_memory=bool(on_gpu))
    queued: list[Tensor] = []
    used = 0

    def wait() -> None:
        for device in {tensor.device for tensor in on_gpu}:
            torch.cuda.current_stream(device).synchronize()

    for tensor in tensors:
        if not _fits_buffer(tensor):
            queued.append(tensor)
            continue
        if used + _padded_bytes(tensor) > size:
            wait()
            yield from (each.cpu() for each in queued)
            queued = []
            used = 0
        view = buffer[used : used + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        queued.append(view.copy_(tensor, non_blocking=True))
        used += _padded_bytes(tensor)
    wait()
    yield from (each.cpu() for each in queued)


def _fits_buffer(tensor: Tensor) -> bool:
    return tensor.is_cuda and 0 < tensor.nbytes <= _BUFFER_BYTES


def _padded_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
