"""Reading a file of `torch.save` without running its code and without loading its tensors.

`torch.load` holds or maps the whole file, both of which count against a cap on memory, and it
accepts a flipped bit. Here each tensor is read when it is needed, and checksums can be compared.
"""

import math
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from asr_core.errors import Refused
from asr_core.system.oom import is_out_of_memory

# The classes of the settings that trainers save beside the weights. Any other name counts as code.
_HARMLESS = re.compile(
    r"(argparse|omegaconf|pathlib|numpy|typing|fairseq|icefall|lhotse|collections)\.[\w.]+"
    r"|(builtins|__builtin__)\.(dict|list|tuple|set|int|long|float|str|unicode|bool|object)"
    r"|(builtins|__builtin__)\.(bytearray|complex)"
    r"|_codecs\.encode|copy_?reg\._reconstructor|torch\.(Size|device|Tensor|torch_version\.\w+)"
)
_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.storage.UntypedStorage": torch.uint8,
}
_DTYPES = {f"torch.{name}": x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# A zip member's header ends with the lengths of its name and its extra field, which follow it.
_ZIP_HEADER = struct.Struct("<26xHH")
_BLOCK_BYTES = 1 << 22


@dataclass
class _Storage:
    path: Path
    dtype: torch.dtype
    size: int  # in bytes
    position: int = -1  # of its first byte in the file


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is still in its file."""

    storage: _Storage
    offset: int  # in elements, within the storage
    count: int  # the elements of the storage that it spans
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def read(self) -> Tensor:
        """Read the tensor from its file, onto the CPU."""
        storage = self.storage
        values = torch.empty(self.count, dtype=storage.dtype)
        with storage.path.open("rb") as file:
            file.seek(storage.position + self.offset * storage.dtype.itemsize)
            size = file.readinto(values.view(torch.uint8).numpy().data)
        if size != values.nbytes:
            raise damaged_file_error(storage.path, "a tensor is cut short")
        return values.as_strided(self.shape, self.stride)

    def part(self, start: int, shape: tuple[int, ...]) -> "LazyTensor":
        """Return the piece of a flat tensor that begins at element `start`, with `shape`."""
        stride = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
        return LazyTensor(self.storage, self.offset + start, math.prod(shape), shape, stride)


class StandIn:
    """A placeholder for a pickled object, which records what that would have been given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @cached_property
    def entries(self) -> dict[Any, Any]:
        """The object's items, if it was a mapping."""
        return {}

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        """Drop `item`, which the pickle adds to an object that was a list."""


class _Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing, so that nothing which a file names can be called."""

    def __init__(self, file: IO[bytes], path: Path, storages: dict[str, _Storage]) -> None:
        super().__init__(file)
        self._path = path
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name in _KNOWN:
            return _KNOWN[full_name]
        if not _HARMLESS.fullmatch(full_name):
            raise Refused(
                f"{self._path} holds code ({full_name}), which is never run. Where you trust it, "
                "write its weights alone with torch.save(model.state_dict(), path)."
            )
        return type(name, (StandIn,), {})

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype, key, _, count = pid[:5]
        return self._storages.setdefault(key, _Storage(self._path, dtype, count * dtype.itemsize))


def _rebuild_tensor(storage: _Storage, offset: int, shape: Any, stride: Any, *_: Any) -> LazyTensor:
    axes = [(int(size), int(step)) for size, step in zip(shape, stride, strict=True)]
    count = 0
    if math.prod(shape):
        count = 1 + sum((size - 1) * step for size, step in axes)
    end = (offset + count) * storage.dtype.itemsize
    if min(offset, *shape, *stride, 0) < 0 or end > storage.size:
        raise ValueError("a tensor lies outside its storage")
    return LazyTensor(storage, offset, count, shape, stride)


def _rebuild_from_bytes(storage: _Storage, offset: int, shape: Any, stride: Any, *rest: Any) -> Any:
    """Rebuild a tensor of a newer type, such as float8, whose storage is saved as plain bytes."""
    _requires_grad, _hooks, storage.dtype = rest[:3]
    return _rebuild_tensor(storage, offset, shape, stride)


_KNOWN: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_from_bytes,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, state: rebuild(*arguments),
    **_STORAGE_DTYPES,
    **_DTYPES,
}


def parse(path: Path, *, verify: bool) -> Any:
    """Return the contents of `path`, with each tensor a `LazyTensor` and each object a `StandIn`.

    With `verify`, the file's checksums are compared, if it has any. A file that holds code is
    refused, and a damaged one may raise an exception of any kind.
    """
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        return _parse_zip(file, path, verify) if is_zip else _parse_legacy(file, path)


def read_outline(path: Path, *, verify: bool) -> Any:
    """Call `parse` with `path` and `verify`, and turn any failure into a refusal."""
    try:
        return parse(path, verify=verify)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error}. Check the path and the storage.") from error
    except Exception as error:
        if isinstance(error, Refused) or is_out_of_memory(error):
            raise
        raise damaged_file_error(path, f"{type(error).__name__}: {str(error)[:200]}") from error


def _parse_zip(file: IO[bytes], path: Path, verify: bool) -> Any:
    storages: dict[str, _Storage] = {}
    with zipfile.ZipFile(file) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if verify:
            for member in members.values():
                with archive.open(member) as content:  # Reading to the end compares the checksum.
                    while content.read(_BLOCK_BYTES):
                        pass
        with archive.open(members["data.pkl"]) as content:
            outline = _Unpickler(content, path, storages).load()
    for key, storage in storages.items():
        member = members[f"data/{key}"]
        if member.compress_size != storage.size:
            raise ValueError(f"{member.filename} is compressed, or has the wrong size")
        file.seek(member.header_offset)
        lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
        storage.position = file.tell() + sum(lengths)
    return outline


def _parse_legacy(file: IO[bytes], path: Path) -> Any:
    """Parse the format before torch 1.6: five pickles, then each storage after its length."""
    storages: dict[str, _Storage] = {}
    pickles = (_Unpickler(file, path, storages).load() for _ in range(5))
    if next(pickles) != _LEGACY_MAGIC:
        raise ValueError("it does not begin as torch's files do")
    _, _, outline, keys = pickles
    position = file.tell()
    for key in keys:
        storages[key].position = position + 8
        position += 8 + storages[key].size
    if position != path.stat().st_size or len(keys) != len(storages):
        raise ValueError(f"it has {path.stat().st_size} bytes, and its tensors end at {position}")
    return outline


def damaged_file_error(path: Path, problem: str) -> Refused:
    """Return the refusal to raise for the file at `path`, which has `problem`."""
    return Refused(
        f"{path} is damaged, or is no file of torch.save ({problem}). Copy or download it again."
    )
