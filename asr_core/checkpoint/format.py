"""One checkpoint on disk: a self-describing folder without pickles."""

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
from asr_core.errors import Refused
from asr_core.storage import files
from asr_core.tokenizer import Tokenizer

MODEL, OPTIMIZER = "model.safetensors", "optimizer.safetensors"
EMA, EXTRA = "ema.safetensors", "extra.safetensors"  # the moving average; a recipe's own state
STATE, CONFIG, TOKENIZER, SOURCE = "state.json", "config.yaml", "tokenizer.model", "model.py"
MODULES = "modules.zip"  # the neighbours that SOURCE imports, if any
DESCRIPTION = "pretrained.json"  # so that a pretrained model needs neither hub nor folder again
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
    model: dict[str, Tensor]
    optimizer: dict[str, Tensor]  # under "<parameter>/<entry>"
    state: dict[str, Any]
    attachments: dict[str, bytes]  # the config, the tokenizer and the model's source
    more: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # EMA and EXTRA, if any
    optimizer_parts: Sequence[Path] = ()  # the ranks' own files, in place of `optimizer`

    @property
    def tensor_files(self) -> dict[str, dict[str, Tensor]]:
        return {MODEL: self.model, OPTIMIZER: self.optimizer} | self.more

    @property
    def size(self) -> int:
        tensors = [tensor for file in self.tensor_files.values() for tensor in file.values()]
        return sum(t.nbytes for t in tensors) + sum(map(len, self.attachments.values()))


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file({key: t.contiguous() for key, t in tensors.items()}, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def write_checkpoint(folder: Path, contents: Contents) -> None:
    with files.whole_folder(folder) as partial:
        names = sorted([STATE, *contents.tensor_files, *contents.attachments])
        files.write_json(partial / STATE, upgrade.stamped(contents.state) | {"files": names})
        for name, tensors in contents.tensor_files.items():
            if name == OPTIMIZER and contents.optimizer_parts:
                parts.join(contents.optimizer_parts, partial / name)
            else:
                write_tensors(partial / name, tensors)
            os.chmod(partial / name, (partial / STATE).stat().st_mode)  # it ignores the umask
        for name, content in contents.attachments.items():
            (partial / name).write_bytes(content)
        sums = [f"{files.sha256(path)}  {path.name}\n" for path in sorted(partial.iterdir())]
        (partial / CHECKSUMS).write_text("".join(sums))


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __str__(self) -> str:
        return str(self.folder)

    def damage(self, *, in_tensors: bool = True) -> str | None:
        """What is wrong with the files, if anything. A newer format is refused outright.

        So is a file that the system will not read just now, since it may well be whole.
        """
        upgrade.refuse_a_newer_format(self.folder / STATE)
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
        return upgrade.read_state(self.folder / STATE)

    @property
    def step(self) -> int:
        return int(self.state["progress"]["step"])

    @cached_property
    def config(self) -> dict[str, Any]:
        return upgrade.read_config(self.folder / CONFIG)

    @cached_property
    def digest(self) -> str:
        """Identifies the contents, wherever the folder is moved."""
        return files.sha256(self.folder / CHECKSUMS)

    def added_files(self) -> list[Path]:
        """What has been put into its folder since it was written."""
        own = {*_ALL_FILES, "__pycache__"}
        with suppress(OSError):
            own |= self._checksums().keys()
        return sorted(path for path in self.folder.iterdir() if path.name not in own)

    def has(self, name: str) -> bool:
        return name in self._checksums()

    @property
    def pieces(self) -> list[str]:
        """Those of its tokenizer, if it has one."""
        return self.tokenizer.pieces if self.has(TOKENIZER) else []

    @property
    def tokenizer(self) -> Tokenizer:
        if not self.has(TOKENIZER):
            raise Refused(f"{self} was trained without a tokenizer, so it gives no text.")
        return Tokenizer((self.folder / TOKENIZER).read_bytes())

    @property
    def attachments(self) -> dict[str, bytes]:
        names = self._checksums().keys() - {STATE, *_TENSOR_FILES}
        return {name: (self.folder / name).read_bytes() for name in names}

    def read(self, name: str, key: str) -> Tensor:
        return dict(self.read_each(name, [key]))[key]

    def read_each(self, name: str, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        with self._open(name) as file:
            for key in keys:
                yield key, file.get_tensor(key)

    def shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        with self._open(name) as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}

    def read_into(self, name: str, targets: dict[str, Tensor]) -> None:
        """Fill `targets` one at a time, so that loading takes the memory of one tensor."""
        for key, tensor in self.read_each(name, targets):
            targets[key].detach().copy_(tensor)

    def _checksums(self) -> dict[str, str]:
        lines = (self.folder / CHECKSUMS).read_bytes().decode("ascii", "replace").splitlines()
        return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        # Not memory-mapped: the mapping would count against a cap on the data segment.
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
