"""Saving, in the background where memory allows."""

import shutil
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch import Tensor

from asr_core.checkpoint.config import CheckpointConfig
from asr_core.checkpoint.format import Contents, write_tensors
from asr_core.checkpoint.store import Store
from asr_core.errors import Failed
from asr_core.system import cgroups, threads
from asr_core.system.oom import is_out_of_memory


class SaveFailed(Failed):
    """The disk or the memory was full. A later save may succeed."""


class Writer:
    """Writes one checkpoint at a time, and prunes only once it is committed."""

    def __init__(self, store: Store, config: CheckpointConfig) -> None:
        self.store, self.config = store, config
        self._thread = threads.Pool(1, "checkpoint")
        self._thread.submit(int).result()  # start it now: later there may be no room for a stack
        self._pending: futures.Future[None] | None = None

    def start(self, step: int, contents: Contents, *, may_copy: bool) -> bool:
        """Begin to save. If this returns False no copy was made, and the caller must `finish`."""
        copy = _snapshot(contents) if may_copy and self.config.background else None
        self._pending = self._thread.submit(self._write, step, copy or contents)
        return copy is not None

    def write_part(
        self, step: int, rank: int, tensors: dict[str, Tensor], tick: Callable[[], None]
    ) -> None:
        """Write this rank's shard of the optimizer's state. Raises `SaveFailed`."""

        def write() -> None:
            with self._failing(step, sum(each.nbytes for each in tensors.values())):
                (path := self.store.part(step, rank)).parent.mkdir(parents=True, exist_ok=True)
                write_tensors(path, tensors)

        self._pending = self._thread.submit(write)
        self.finish(tick)

    def drop_parts(self, step: int) -> None:
        shutil.rmtree(self.store.part(step, 0).parents[1], ignore_errors=True)

    @property
    def is_busy(self) -> bool:
        return self._pending is not None

    @property
    def has_result(self) -> bool:
        return self._pending is not None and self._pending.done()

    def finish(self, tick: Callable[[], None]) -> None:
        """Wait for the save under way, if any. Raises `SaveFailed`."""
        if self._pending is None:
            return
        while not futures.wait([self._pending], timeout=0.25).done:
            tick()  # slow storage is not a frozen rank
        pending, self._pending = self._pending, None
        pending.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, step: int, contents: Contents) -> None:
        try:
            size = contents.size + sum(
                x.stat().st_size for x in contents.optimizer_parts if x.exists()
            )
            with self._failing(step, size):
                self.store.save(step, contents)
                self.store.prune(self.config.keep_last, self.config.keep_best, contents.state)
        finally:
            self.drop_parts(step)

    @contextmanager
    def _failing(self, step: int, size: int) -> Iterator[None]:
        path = self.store.path(step)
        try:
            yield
        except OSError as error:
            free = "an unknown amount"
            with suppress(OSError):
                free = f"{shutil.disk_usage(self.store.folder.parent).free / 1e6:.1f} MB"
            raise SaveFailed(
                f"Cannot save {path}: {error}. It needs {size / 1e6:.1f} MB, and the disk "
                f"has {free} free. Earlier checkpoints are whole. Free some space there."
            ) from None
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            message = f"Cannot save {path}: out of memory. Earlier checkpoints are whole."
            raise SaveFailed(message) from None


def _snapshot(contents: Contents) -> Contents | None:
    """A copy in host memory, which training cannot change; None if there is no room to spare."""
    if cgroups.available_bytes() < 3 * contents.size:
        return None
    try:
        model, optimizer, *more = (
            {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            for tensors in contents.tensor_files.values()
        )
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
    return replace(
        contents, model=model, optimizer=optimizer, more=dict(zip(contents.more, more, strict=True))
    )
