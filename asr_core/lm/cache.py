"""Large ARPA files, parsed once into arrays that all processes map into their memory."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from asr_core import files, kept
from asr_core.lm.arpa import read_arpa
from asr_core.lm.ngram import Level, NGram
from asr_core.lm.words import word_ids
from asr_core.text import TextConfig

log = logging.getLogger(__name__)
LEAST_BYTES = 1 << 20  # a smaller file is parsed in an instant
_VERSION = 1
_INFO, _IDS = "info.json", "ids.json"


class ArpaFile:
    """Each part is read when it is first needed."""

    def __init__(self, path: Path, text: TextConfig) -> None:
        self._path, self._text, found = path, text, path.stat()
        self._stamp = _digest(_VERSION, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        self._is_kept = found.st_size >= LEAST_BYTES
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._home = Path(root, "asr-core", "lm", _digest(path.resolve()))

    @cached_property
    def ngram(self) -> NGram:
        if self._info is None:
            return self._parsed
        vars(self).pop("_parsed", None)  # for the mapped arrays, which are shared

        def mapped(name: str, order: int) -> Any:
            return np.asarray(np.load(self._home / self._stamp / f"{name}-{order}.npy", "r"))

        orders = range(1, self._info["order"] + 1)
        levels = [Level(*(mapped(name, order) for name in Level._fields)) for order in orders]
        return NGram(self._info["words"], levels)

    @cached_property
    def sha256(self) -> str:
        return str(self._info["sha256"]) if self._info else files.sha256(self._path)

    @cached_property
    def word_ids(self) -> dict[str, int]:
        def write(path: Path) -> None:
            files.write_json(path, word_ids(self.ngram, self._text))

        ids = self._info and self._kept(f"{self._stamp}-{_digest(self._text.key)}", _IDS, write)
        return ids or word_ids(self.ngram, self._text)

    @cached_property
    def _parsed(self) -> NGram:
        return read_arpa(self._path)

    @cached_property
    def _info(self) -> dict[str, Any] | None:
        return self._kept(self._stamp, _INFO, self._write) if self._is_kept else None

    def _write(self, path: Path) -> None:
        log.warning(f"Parsing {self._path}, which takes a while. It is kept in {self._home}")
        for outdated in self._home.glob("[!.]*"):  # of earlier contents of that file
            if not outdated.name.startswith(self._stamp):
                shutil.rmtree(outdated, ignore_errors=True)
        model = self._parsed
        for order, level in enumerate(model.levels, 1):
            for name, array in level._asdict().items():
                np.save(path.with_name(f"{name}-{order}.npy"), array)
        info = {"source": ascii(str(self._path)), "sha256": files.sha256(self._path)}
        files.write_json(path, info | {"order": model.order, "words": model.words})

    def _kept(self, key: str, name: str, write: Callable[[Path], None]) -> Any:
        """The contents of that JSON file, or None if the cache cannot be written to."""
        try:
            return files.read_json(kept.make_once(self._home / key, name, write, _distrust))
        except (OSError, kept.Unwritable) as error:
            log.warning(
                f"{self._path} is parsed anew at each start, since it cannot be kept in "
                f"{self._home}: {error.__cause__ or error}. Set XDG_CACHE_HOME to another folder."
            )
            return None


def _distrust(path: Path) -> None:
    raise ValueError(f"{kept.CHECKSUMS} is missing")


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
