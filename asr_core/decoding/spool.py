"""A list that moves to a temporary file as it grows, so that hours of frames take little memory."""

import pickle
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_BYTES_IN_MEMORY = 1 << 22


class Spool(Generic[_Item]):
    """An append-only list of compressed items, readable in both directions and repeatedly."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._offsets = [0]
        weakref.finalize(self, self._file.close)

    def append(self, item: _Item) -> None:
        """Add a copy of `item` at the end."""
        self._file.seek(self._offsets[-1])
        self._file.write(zlib.compress(pickle.dumps(item), level=1))
        self._offsets.append(self._file.tell())

    def __iter__(self) -> Iterator[_Item]:
        return map(self._read, range(len(self._offsets) - 1))

    def __reversed__(self) -> Iterator[_Item]:
        return map(self._read, reversed(range(len(self._offsets) - 1)))

    def _read(self, index: int) -> _Item:
        self._file.seek(self._offsets[index])
        stored = self._file.read(self._offsets[index + 1] - self._offsets[index])
        return pickle.loads(zlib.decompress(stored))
