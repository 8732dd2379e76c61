"""Moving a loaded share from a worker through a socket, into pinned memory and onto the GPU.

Tensors travel as bare bytes, straight into the memory that they stay in. A thread that receives
them therefore holds the interpreter's lock for next to no time.
"""

import pickle
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from asr_core.data.load.loading import Loaded
from asr_core.system.oom import is_out_of_memory

_LENGTH_BYTES = 8


def send(connection: socket.socket, message: object) -> None:
    """Send `message` over `connection`. All of it is pickled but the tensors of a `Loaded`."""
    tensors: list[Tensor] = []
    if isinstance(message, Loaded) and message.examples:
        tensors = message.examples.tensors
        stubs = [torch.empty_like(tensor, device="meta") for tensor in tensors]
        message = replace(message, examples=message.examples.with_tensors(stubs))
    pickled = pickle.dumps(message)
    connection.sendall(len(pickled).to_bytes(_LENGTH_BYTES, "little") + pickled)
    for tensor in tensors:
        connection.sendall(_as_bytes(tensor))


def receive(connection: socket.socket, *, pinned: bool = False) -> Any:
    """Return the next message from `connection`, with its tensors in `pinned` memory if asked.

    Raises:
        EOFError: If the other end has closed.
    """
    prefix = _receive_into(connection, memoryview(bytearray(_LENGTH_BYTES)))
    length = int.from_bytes(prefix, "little")
    message = pickle.loads(_receive_into(connection, memoryview(bytearray(length))))
    if isinstance(message, Loaded) and message.examples:
        stubs = message.examples.tensors
        tensors = [torch.empty(stub.shape, dtype=stub.dtype, pin_memory=pinned) for stub in stubs]
        for tensor in tensors:
            _receive_into(connection, _as_bytes(tensor))
        message.examples = message.examples.with_tensors(tensors)
    return message


class Uploader:
    """A CUDA stream for copies to `device`, so that they overlap with the update under way."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._compute_stream = torch.cuda.current_stream(device)
        self._copy_stream = torch.cuda.Stream(device)

    def upload(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return copies of `tensors` on the GPU, once they are complete for any stream to read.

        This blocks, so call it off the main thread. If the GPU is full, the tensors are returned
        as they are, and each micro-batch copies its own part.
        """
        try:
            with torch.cuda.stream(self._copy_stream):
                copies = [tensor.to(self._device, non_blocking=True) for tensor in tensors]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return tensors
        for copy in copies:  # Otherwise the next upload could take memory that is being read.
            copy.record_stream(self._compute_stream)
        # An event is used, since waiting for a stream is an error while a graph is being prepared.
        self._copy_stream.record_event().synchronize()
        return copies


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.numpy().data.cast("B")


def _receive_into(connection: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        count = connection.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        filled += count
    return buffer
