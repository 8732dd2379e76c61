"""Merging the ranks' safetensors files of a sharded optimizer, in constant memory.

The safetensors library writes only tensors that are all in memory, and the point of sharding is
that no rank holds them all. Mapping the files would count against a rank's memory too. So this
writes the merged header, and copies the tensors' bytes a block at a time.
"""

import json
import math
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

_HEADER_LENGTH = struct.Struct("<Q")
_BLOCK_BYTES = 1 << 22


class _Entry(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    file: IO[bytes]
    start: int  # the position of its first byte in `file`
    size: int  # in bytes

    @property
    def element_size(self) -> int:
        return self.size // max(1, math.prod(self.shape))


def join(parts: Sequence[Path], destination: Path) -> None:
    """Write all tensors of the files `parts` to the one file `destination`."""
    with ExitStack() as stack:
        entries = []
        for part in parts:
            entries += _read_header(stack.enter_context(part.open("rb")))
        # The widest types come first, which aligns every tensor, as in the library's own files.
        entries.sort(key=lambda entry: (-entry.element_size, entry.name))
        output = stack.enter_context(destination.open("wb"))
        output.write(_encode_header(entries))
        for entry in entries:
            entry.file.seek(entry.start)
            for offset in range(0, entry.size, _BLOCK_BYTES):
                size = min(_BLOCK_BYTES, entry.size - offset)
                if output.write(entry.file.read(size)) != size:
                    raise OSError(f"{entry.file.name} ends within {entry.name}")


def _read_header(file: IO[bytes]) -> list[_Entry]:
    (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
    entries = []
    for name, info in json.loads(file.read(length)).items():
        begin, end = info["data_offsets"]
        start = _HEADER_LENGTH.size + length + begin
        entries.append(_Entry(name, info["dtype"], info["shape"], file, start, end - begin))
    return entries


def _encode_header(entries: list[_Entry]) -> bytes:
    header = {}
    end = 0
    for entry in entries:
        offsets = [end, end + entry.size]
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
        end += entry.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _HEADER_LENGTH.pack(len(text)) + text
