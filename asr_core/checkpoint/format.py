"""The format of a checkpoint: a self-describing folder without pickles."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
from safetensors.torch import save_file
from torch import Tensor

from asr_core.checkpoint import parts, upgrade
from asr_core.checkpoint.host_copies import copy_to_host
from asr_core.errors import Refused
from asr_core.storage import files
from asr_core.tokenizer import Tokenizer

MODEL = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
EMA = "ema.safetensors"  # the moving average of the weights
EXTRA = "extra.safetensors"  # the tensors of the recipe's own state
STATE = "state.json"
CONFIG = "config.yaml"
TOKENIZER = "tokenizer.model"
SOURCE = "model.py"
MODULES = "modules.zip"  # the neighbours that SOURCE imports, if any
DESCRIPTION = "pretrained.json"  # a pretrained model's architecture, so that no hub is needed
CODEC = "tokenizer.bin"  # a model family's own tokenizer, whose pieces are in TOKENIZER
CHECKSUMS = "checksums.sha256"
DROP_OPTIMIZER = "Set checkpoint.reset_optimizer=true to go on with fresh optimizer state."
_FILE_NAME = re.compile(r"\w[\w.-]*")
_TENSOR_FILES = (MODEL, OPTIMIZER, EMA, EXTRA)
_ALL_FILES = (
    *_TENSOR_FILES,
    STATE,
    CONFIG,
    TOKENIZER,
    CODEC,
    SOURCE,
    MODULES,
    DESCRIPTION,
    CHECKSUMS,
)


@dataclass(frozen=True)
class Contents:
    """Everything that is written into one checkpoint."""

    model: dict[str, Tensor]
    optimizer: dict[str, Tensor]  # under "<parameter>/<entry>"
    state: dict[str, Any]
    attachments: dict[str, bytes]  # the config, the tokenizer and the model's source
    optional: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # EMA and EXTRA, if any
    optimizer_parts: Sequence[Path] = ()  # the ranks' own files, in place of `optimizer`

    @property
    def tensor_files(self) -> dict[str, dict[str, Tensor]]:
        """The tensors, by the name of the file that they go to."""
        return {MODEL: self.model, OPTIMIZER: self.optimizer} | self.optional

    @property
    def size(self) -> int:
        """The bytes that the tensors and attachments take."""
        tensors = [tensor for file in self.tensor_files.values() for tensor in file.values()]
        return sum(t.nbytes for t in tensors) + sum(map(len, self.attachments.values()))


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write `tensors` to the safetensors file `path`. A failure raises `OSError`."""
    tensors = tensors | copy_to_host({key: x for key, x in tensors.items() if x.is_cuda})
    try:
        save_file({key: t.contiguous() for key, t in tensors.items()}, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def write_checkpoint(folder: Path, contents: Contents) -> None:
    """Write `contents` and their checksums to `folder`, atomically."""
    with files.atomic_folder(folder) as scratch:
        names = sorted([STATE, *contents.tensor_files, *contents.attachments])
        files.write_json(scratch / STATE, upgrade.with_version(contents.state) | {"files": names})
        for name, tensors in contents.tensor_files.items():
            if name == OPTIMIZER and contents.optimizer_parts:
                parts.join(contents.optimizer_parts, scratch / name)
            else:
                write_tensors(scratch / name, tensors)
            # safetensors ignores the umask.
            os.chmod(scratch / name, (scratch / STATE).stat().st_mode)
        for name, content in contents.attachments.items():
            (scratch / name).write_bytes(content)
        sums = [f"{files.sha256(path)}  {path.name}\n" for path in sorted(scratch.iterdir())]
        (scratch / CHECKSUMS).write_text("".join(sums))


def no_tokenizer_error(source: str) -> Refused:
    """Return the refusal to get text from the model at `source`, which has no tokenizer."""
    return Refused(f"{source} was trained without a tokenizer, so it gives no text.")


class Checkpoint:
    """A checkpoint on disk, which is read lazily. Call `find_damage` before relying on it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __str__(self) -> str:
        return str(self.folder)

    def find_damage(self, *, in_tensors: bool = True) -> str | None:
        """Verify the files, and return what is wrong with them, or None.

        The tensor files are verified only with `in_tensors`. A newer format is refused. So is a
        file that the system cannot read at the moment, since it may well be intact.
        """
        upgrade.check_version(self.folder / STATE)
        try:
            sums = self._checksums()
            if STATE not in sums or not all(map(_FILE_NAME.fullmatch, sums)):
                return f"{CHECKSUMS} is incomplete"
            for name, digest in sums.items():
                is_checked = in_tensors or name not in _TENSOR_FILES
                if is_checked and files.sha256(self.folder / name) != digest:
                    return f"{name} does not match its checksum"
            if not sums.keys() >= set(self.state["files"]):
                return f"{CHECKSUMS} is incomplete"
        except (FileNotFoundError, IsADirectoryError) as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:
            raise Refused(f"Cannot read {self}: {error}. Check the storage.") from error
        return None

    @cached_property
    def state(self) -> dict[str, Any]:
        """The contents of state.json, in the newest format."""
        return upgrade.read_state(self.folder / STATE)

    @property
    def step(self) -> int:
        """The number of updates that the weights have had."""
        return int(self.state["progress"]["step"])

    @cached_property
    def config(self) -> dict[str, Any]:
        """The settings that it was trained with, in the newest format."""
        return upgrade.read_config(self.folder / CONFIG)

    @cached_property
    def digest(self) -> str:
        """A digest that identifies the contents, wherever the folder is moved."""
        return files.sha256(self.folder / CHECKSUMS)

    def is_same_model(self, other: "Checkpoint") -> bool:
        """Return whether no accepted change of the model lies between this and `other`."""
        return bool(self.state["model_since_step"] == other.state["model_since_step"])

    def added_files(self) -> list[Path]:
        """Return the files that someone has put into the folder since it was written."""
        expected = {*_ALL_FILES, "__pycache__"}
        with suppress(OSError):
            expected |= self._checksums().keys()
        return sorted(path for path in self.folder.iterdir() if path.name not in expected)

    def has(self, name: str) -> bool:
        """Return whether the checkpoint was written with the file `name`."""
        return name in self._checksums()

    @property
    def pieces(self) -> list[str]:
        """The tokenizer's vocabulary, which is empty without a tokenizer."""
        return self.tokenizer.pieces if self.has(TOKENIZER) else []

    @property
    def tokenizer(self) -> Tokenizer:
        """The stored tokenizer. A checkpoint without one is refused."""
        if not self.has(TOKENIZER):
            raise no_tokenizer_error(str(self))
        return Tokenizer((self.folder / TOKENIZER).read_bytes())

    @property
    def attachments(self) -> dict[str, bytes]:
        """The contents of all files but the state and the tensors, by name."""
        names = self._checksums().keys() - {STATE, *_TENSOR_FILES}
        return {name: (self.folder / name).read_bytes() for name in names}

    def read(self, name: str, key: str) -> Tensor:
        """Read the tensor `key` from the file `name`."""
        return dict(self.read_each(name, [key]))[key]

    def read_each(self, name: str, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield each of `keys` with its tensor from the file `name`, one at a time."""
        with self._open(name) as file:
            for key in keys:
                yield key, file.get_tensor(key)

    def shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor in the file `name`, without reading any."""
        with self._open(name) as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}

    def read_into(self, name: str, targets: dict[str, Tensor]) -> None:
        """Fill `targets` in place from the file `name`, in the memory of one tensor."""
        for key, tensor in self.read_each(name, targets):
            targets[key].detach().copy_(tensor)

    def _checksums(self) -> dict[str, str]:
        lines = (self.folder / CHECKSUMS).read_bytes().decode("ascii", "replace").splitlines()
        columns = [line.partition("  ") for line in lines]
        return {name: digest for digest, _, name in columns}

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        # A memory mapping would count against a cap on the data segment, so pread is used.
        with safetensors.safe_open(self.folder / name, "pt", backend="pread") as file:
            yield file


class ImportedCheckpoint(Checkpoint):
    """Another toolkit's checkpoint, which a model family presents under our names and keys.

    Its weights, optimizer state and step can be used. Its position in the data cannot.
    """

    toolkit: str  # the name of the toolkit that wrote it
    options: dict[str, Any]  # the settings that it was trained with, under our dotted keys

    @property
    def last_rate(self) -> float | None:
        """The learning rate of its last update, if it records one."""
        raise NotImplementedError

    def describe_model(self) -> str:
        """Return its architecture and size in one line."""
        raise NotImplementedError

    def require_features(self, kind: str) -> None:
        """Refuse a run whose `features.kind` shows that it trains a model of another family."""
        raise NotImplementedError
