"""Saving, in the background where memory allows."""

import shutil
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import replace

from asr_core import cgroups
from asr_core.checkpoint.config import CheckpointConfig
from asr_core.checkpoint.format import Contents, write_checkpoint
from asr_core.checkpoint.store import Store
from asr_core.oom import is_out_of_memory


class Writer:
    """Writes one checkpoint at a time, and prunes only once it is committed."""

    def __init__(self, store: Store, config: CheckpointConfig) -> None:
        self._store, self._config = store, config
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._thread.submit(int).result()  # start it now: later there may be no room for a stack
        self._pending: futures.Future[str | None] | None = None

    def start(self, step: int, contents: Contents, *, may_copy: bool) -> bool:
        """Begin to save. If this returns False no copy was made, and the caller must `finish`."""
        copy = _snapshot(contents) if may_copy and self._config.background else None
        self._pending = self._thread.submit(self._write, step, copy or contents)
        return copy is not None

    @property
    def is_busy(self) -> bool:
        return self._pending is not None

    @property
    def has_result(self) -> bool:
        return self._pending is not None and self._pending.done()

    def finish(self, tick: Callable[[], None]) -> str | None:
        """Wait for the save under way, if any; return why it failed, if it did."""
        if self._pending is None:
            return None
        while not futures.wait([self._pending], timeout=0.25).done:
            tick()  # slow storage is not a frozen rank
        pending, self._pending = self._pending, None
        return pending.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, step: int, contents: Contents) -> str | None:
        path = self._store.path(step)
        try:
            write_checkpoint(path, contents)
            since_step = contents.state["meters"]["since_step"]
            self._store.prune(self._config.keep_last, self._config.keep_best, since_step)
        except OSError as error:
            free = "an unknown amount"
            with suppress(OSError):
                free = f"{shutil.disk_usage(self._store.folder.parent).free / 1e6:.1f} MB"
            return (
                f"Cannot save {path}: {error}. It needs {contents.size / 1e6:.1f} MB, and the disk "
                f"has {free} free. Earlier checkpoints are whole. Free some space there."
            )
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return f"Cannot save {path}: out of memory. Earlier checkpoints are whole."
        return None


def _snapshot(contents: Contents) -> Contents | None:
    """A copy in host memory, which training cannot change; None if there is no room to spare."""
    if cgroups.available_bytes() < 3 * contents.size:
        return None
    try:
        model, optimizer = (
            {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            for tensors in (contents.model, contents.optimizer)
        )
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
    return replace(contents, model=model, optimizer=optimizer)
