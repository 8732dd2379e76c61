"""Joining safetensors files, in no more memory than a block."""

import json
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

_LENGTH = struct.Struct("<Q")
_BLOCK = 1 << 22
_BITS = {"BOOL": 8}  # the other types' names have theirs, as in F32 and F8_E5M2


def join(parts: Sequence[Path], whole: Path) -> None:
    with ExitStack() as stack:
        entries: list[tuple[str, dict[str, Any], IO[bytes], int]] = []
        for file in (stack.enter_context(part.open("rb")) for part in parts):
            header = json.loads(file.read(*_LENGTH.unpack(file.read(_LENGTH.size))))
            entries += [(name, each, file, file.tell()) for name, each in header.items()]
        # The widest types come first, which aligns all, as in the library's own files.
        entries.sort(key=lambda entry: (-_bits(entry[1]["dtype"]), entry[0]))
        header, end = {}, 0
        for name, each, _, _ in entries:
            first, last = each["data_offsets"]
            header[name] = each | {"data_offsets": [end, end + last - first]}
            end += last - first
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        output = stack.enter_context(whole.open("wb"))
        output.write(_LENGTH.pack(len(text)) + text)
        for name, each, source, start in entries:
            first, last = each["data_offsets"]
            source.seek(start + first)
            for place in range(first, last, _BLOCK):
                if output.write(source.read(size := min(_BLOCK, last - place))) != size:
                    raise OSError(f"{source.name} ends within {name}")


def _bits(dtype: str) -> int:
    return _BITS.get(dtype) or int(dtype.partition("_")[0].lstrip("BCFIU"))
