"""A file of `torch.save`, read without running its code and without loading its tensors.

`torch.load` holds or maps the whole file, both of which count against a cap on memory, and it
accepts a flipped bit. Here each tensor is read when it is needed, and checksums are compared.
"""

import math
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from asr_core.errors import Refused
from asr_core.system.oom import is_out_of_memory

# What trainers keep beside the weights. Any other name is taken for code.
SETTINGS = re.compile(
    r"(argparse|omegaconf|pathlib|numpy|typing|fairseq|icefall|collections)\.[\w.]+"
    r"|(builtins|__builtin__)\.(dict|list|tuple|set|int|long|float|str|unicode|bool|object)"
    r"|_codecs\.encode|copy_?reg\._reconstructor|torch\.(Size|device)"
)
_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<26xHH")  # which ends with the lengths of the name and the extras
_BLOCK = 1 << 22


@dataclass
class _Storage:
    path: Path
    dtype: torch.dtype
    size: int  # in bytes
    position: int = -1


@dataclass(frozen=True)
class Unread:
    """A tensor that is still in its file."""

    storage: _Storage
    offset: int
    count: int  # of the values from its first to its last
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def read(self) -> Tensor:
        storage, width = self.storage, self.storage.dtype.itemsize
        values = torch.empty(self.count, dtype=storage.dtype)
        with storage.path.open("rb") as file:
            file.seek(storage.position + self.offset * width)
            size = file.readinto(values.view(torch.uint8).numpy().data)
        if size != values.nbytes:
            raise damaged(storage.path, "a tensor is cut short")
        return values.as_strided(self.shape, self.stride)

    def part(self, start: int, shape: tuple[int, ...]) -> "Unread":
        """Of a flat tensor."""
        stride = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
        return Unread(self.storage, self.offset + start, math.prod(shape), shape, stride)


class StandIn:
    """In place of an object of the writer's classes. It keeps what that would have been given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def append(self, item: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    """It imports nothing, so nothing that a file names can be called."""

    def __init__(self, file: IO[bytes], path: Path, storages: dict[str, _Storage]) -> None:
        super().__init__(file)
        self._path, self._storages = path, storages

    def find_class(self, module: str, name: str) -> Any:
        known = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": _unread,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            **_DTYPES,
        }
        if (full := f"{module}.{name}") in known:
            return known[full]
        if not SETTINGS.fullmatch(full):
            raise holds_code(self._path, full)
        return type(name, (StandIn,), {})

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype, key, _, count = pid[:5]
        return self._storages.setdefault(key, _Storage(self._path, dtype, count * dtype.itemsize))


def _unread(storage: _Storage, offset: int, shape: Any, stride: Any, *_: Any) -> Unread:
    steps = [(int(n), int(step)) for n, step in zip(shape, stride, strict=True)]
    count = 1 + sum((n - 1) * step for n, step in steps) if math.prod(shape) else 0
    if (
        min(offset, *shape, *stride, 0) < 0
        or (offset + count) * storage.dtype.itemsize > storage.size
    ):
        raise ValueError("a tensor lies outside its storage")
    return Unread(storage, offset, count, shape, stride)


def holds_code(path: Path, name: str) -> Refused:
    return Refused(
        f"{path} holds code ({name}), which is never run. Where you trust it, write its weights "
        "alone with torch.save(model.state_dict(), path)."
    )


def read_outline(path: Path, *, verify: bool) -> Any:
    """What was saved, with an `Unread` for each tensor and a `StandIn` for each object."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            return _of_zip(file, path, verify) if is_zip else _of_legacy(file, path)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error}. Check the path and the storage.") from error
    except Exception as error:  # a damaged pickle raises all kinds
        if isinstance(error, Refused) or is_out_of_memory(error):
            raise
        raise damaged(path, f"{type(error).__name__}: {str(error)[:200]}") from error


def _of_zip(file: IO[bytes], path: Path, verify: bool) -> Any:
    storages: dict[str, _Storage] = {}
    with zipfile.ZipFile(file) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        for member in members.values() if verify else ():
            with archive.open(member) as content:  # which compares the checksum at the end
                while content.read(_BLOCK):
                    pass
        with archive.open(members["data.pkl"]) as content:
            outline = _Unpickler(content, path, storages).load()
    for key, storage in storages.items():
        if (member := members[f"data/{key}"]).compress_size != storage.size:
            raise ValueError(f"{member.filename} is compressed, or has the wrong size")
        file.seek(member.header_offset)
        lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
        storage.position = file.tell() + sum(lengths)
    return outline


def _of_legacy(file: IO[bytes], path: Path) -> Any:
    """Before torch 1.6: five pickles, and then each storage after eight bytes with its length."""
    storages: dict[str, _Storage] = {}
    pickles = (_Unpickler(file, path, storages).load() for _ in range(5))
    if next(pickles) != _LEGACY_MAGIC:
        raise ValueError("it does not begin as torch's files do")
    _, _, outline, keys = pickles
    position = file.tell()
    for storage in map(storages.__getitem__, keys):
        storage.position, position = position + 8, position + 8 + storage.size
    if position != path.stat().st_size or len(keys) != len(storages):
        raise ValueError(f"it has {path.stat().st_size} bytes, and its tensors end at {position}")
    return outline


def damaged(path: Path, problem: str) -> Refused:
    return Refused(
        f"{path} is damaged, or is no file of torch.save ({problem}). Copy or download it again."
    )
