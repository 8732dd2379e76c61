"""The way of a loaded share: from a worker through a socket, into pinned memory, onto the GPU.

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
    tensors: list[Tensor] = []
    if isinstance(message, Loaded) and message.examples:
        tensors = message.examples.tensors
        stubs = [torch.empty_like(each, device="meta") for each in tensors]
        message = replace(message, examples=message.examples.with_tensors(stubs))
    pickled = pickle.dumps(message)
    connection.sendall(len(pickled).to_bytes(_LENGTH_BYTES, "little") + pickled)
    for tensor in tensors:
        connection.sendall(_bytes_of(tensor))


def receive(connection: socket.socket, *, pinned: bool = False) -> Any:
    """Raises EOFError if the other end has gone."""
    length = int.from_bytes(_fill(connection, memoryview(bytearray(_LENGTH_BYTES))), "little")
    message = pickle.loads(_fill(connection, memoryview(bytearray(length))))
    if isinstance(message, Loaded) and message.examples:
        stubs = message.examples.tensors
        tensors = [torch.empty(x.shape, dtype=x.dtype, pin_memory=pinned) for x in stubs]
        for tensor in tensors:
            _fill(connection, _bytes_of(tensor))
        message.examples = message.examples.with_tensors(tensors)
    return message


class Uploader:
    """Copies to a GPU on a stream of its own, so the copy runs beside the update under way."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._computing = torch.cuda.current_stream(device)
        self._copying = torch.cuda.Stream(device)

    def upload(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns when they are there, so any stream may read them. Call it off the main thread.

        If the GPU is full they stay on the host, and each micro-batch copies its own part.
        """
        try:
            with torch.cuda.stream(self._copying):
                copies = [each.to(self._device, non_blocking=True) for each in tensors]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return tensors
        for copy in copies:  # or the next upload could take their memory while it is being read
            copy.record_stream(self._computing)
        # By an event, since waiting for a stream is an error while a graph is being prepared.
        self._copying.record_event().synchronize()
        return copies


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.numpy().data.cast("B")


def _fill(connection: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        if not (count := connection.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)):
            raise EOFError
        filled += count
    return buffer
