"""Large ARPA files, parsed once into arrays that all processes map into their memory."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from asr_core import __version__
from asr_core.errors import Refused
from asr_core.lm.arpa import read_arpa
from asr_core.lm.ngram import Level, NGram
from asr_core.lm.words import word_ids
from asr_core.storage import cache, files
from asr_core.text import TextConfig

log = logging.getLogger(__name__)
MIN_CACHED_BYTES = 1 << 20  # A smaller file is parsed in an instant.
_INFO = "info.json"
_IDS = "ids.json"


class ArpaFile:
    """An ARPA file whose parts are read when first needed, and cached on disk if it is large.

    The cache is keyed by the file's contents, so a job's copy of it on a node finds the same entry.

    Args:
        path: The ARPA file.
        text: The rules by which its words are normalised.
    """

    def __init__(self, path: Path, text: TextConfig) -> None:
        self._path = path
        self._text = text
        stat = path.stat()
        self._stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        self._is_large = stat.st_size >= MIN_CACHED_BYTES
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._root = Path(home, "asr-core", "lm")

    @cached_property
    def ngram(self) -> NGram:
        """The model. That of a large file is memory-mapped from the cache."""
        if self._info is None:
            return self._parsed
        vars(self).pop("_parsed", None)  # The mapped arrays replace it, and are shared.

        def map_array(name: str, order: int) -> Any:
            return np.asarray(np.load(self._folder("arrays") / f"{name}-{order}.npy", "r"))

        levels = []
        for order in range(1, self._info["order"] + 1):
            levels.append(Level(*(map_array(name, order) for name in Level._fields)))
        return NGram(self._info["words"], levels)

    @cached_property
    def sha256(self) -> str:
        """The file's digest, which for a large file is cached by its size and its times."""
        if not self._is_large:
            return self._read_sha256()
        record = self._root / "paths" / f"{_digest(self._path.resolve())}.json"
        known = files.read_json_or(record, {})
        if known.get("stamp") == self._stamp:
            return str(known["sha256"])
        sha256 = self._read_sha256()
        earlier = known.get("sha256", sha256)
        if earlier != sha256:
            shutil.rmtree(self._root / _digest(earlier), ignore_errors=True)
        with suppress(OSError):  # `_get_or_create` warns of a cache that cannot be written to.
            record.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(record, {"stamp": self._stamp, "sha256": sha256})
        return sha256

    @cached_property
    def word_ids(self) -> dict[str, int]:
        """The model's id for each normalised word."""

        def write(path: Path) -> None:
            files.write_json(path, word_ids(self.ngram, self._text))

        ids = None
        if self._info:
            ids = self._get_or_create(f"words-{_digest(self._text.key)}", _IDS, write)
        return ids or word_ids(self.ngram, self._text)

    @cached_property
    def _parsed(self) -> NGram:
        return read_arpa(self._path)

    @cached_property
    def _info(self) -> dict[str, Any] | None:
        return self._get_or_create("arrays", _INFO, self._write) if self._is_large else None

    def _read_sha256(self) -> str:
        try:
            return files.sha256(self._path)
        except OSError as error:
            raise Refused(f"Cannot read {self._path}: {error.strerror}. Check the file.") from error

    def _write(self, path: Path) -> None:
        log.warning(f"Parsing {self._path}, which takes a while. It is kept in {self._root}")
        model = self._parsed
        for order, level in enumerate(model.levels, 1):
            for name, array in level._asdict().items():
                np.save(path.with_name(f"{name}-{order}.npy"), array)
        files.write_json(path, {"order": model.order, "words": model.words})

    def _folder(self, part: str) -> Path:
        return self._root / _digest(self.sha256) / f"{part}-{__version__}"

    def _get_or_create(self, part: str, name: str, write: Callable[[Path], None]) -> Any:
        """Return the contents of a cached JSON file, or None if the cache cannot be written to."""
        try:
            return files.read_json(cache.get_or_create(self._folder(part), name, write))
        except (OSError, cache.Unwritable) as error:
            log.warning(
                f"{self._path} is parsed anew at each start, since it cannot be kept in "
                f"{self._root}: {error.__cause__ or error}. Set XDG_CACHE_HOME to another folder."
            )
            return None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
