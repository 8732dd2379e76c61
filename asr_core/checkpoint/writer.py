"""Writing checkpoints on a thread, in the background where memory allows."""

import shutil
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace

from torch import Tensor

from asr_core.checkpoint.config import CheckpointConfig
from asr_core.checkpoint.format import Contents, write_tensors
from asr_core.checkpoint.host_copies import copy_to_host
from asr_core.checkpoint.store import Store
from asr_core.errors import Failed
from asr_core.system import cgroups, threads
from asr_core.system.oom import is_out_of_memory


class SaveFailed(Failed):
    """A save that found the disk or the memory full. A later one may succeed."""


class Writer:
    """A thread that writes one checkpoint at a time, and prunes only after a complete one."""

    def __init__(self, store: Store, config: CheckpointConfig) -> None:
        self.store = store
        self.config = config
        self._thread = threads.Pool(1, "checkpoint")
        # The thread is started at once, since later there may be no memory for its stack.
        self._thread.submit(int).result()
        self._pending: futures.Future[None] | None = None

    def start(self, step: int, contents: Contents, *, may_copy: bool) -> bool:
        """Begin to save `contents` as the checkpoint at `step`.

        With `may_copy` the tensors are copied first if memory allows, and the result is True. After
        False the caller must call `finish` before it changes them.
        """
        copy = _snapshot(contents) if may_copy and self.config.background else None
        self._pending = self._thread.submit(self._write, step, copy or contents, self.store.lock())
        return copy is not None

    def write_shard(
        self, step: int, rank: int, tensors: dict[str, Tensor], keep_alive: Callable[[], None]
    ) -> None:
        """Write this rank's shard of the optimizer's state, or raise `SaveFailed`.

        Args:
            step: The step of the checkpoint that it is for.
            rank: This rank.
            tensors: The shard.
            keep_alive: Called several times a second while waiting.
        """

        def write() -> None:
            with self._raising_save_failed(step, sum(each.nbytes for each in tensors.values())):
                path = self.store.shard_path(step, rank)
                path.parent.mkdir(parents=True, exist_ok=True)
                write_tensors(path, tensors)

        self._pending = self._thread.submit(write)
        self.finish(keep_alive)

    def delete_shards(self, step: int) -> None:
        """Delete the ranks' shard files for the checkpoint at `step`."""
        shutil.rmtree(self.store.shard_path(step, 0).parents[1], ignore_errors=True)

    @property
    def is_busy(self) -> bool:
        """True from the start of a save until `finish` has been called."""
        return self._pending is not None

    @property
    def has_result(self) -> bool:
        """True if a save has ended, so that `finish` would not wait."""
        return self._pending is not None and self._pending.done()

    def finish(self, keep_alive: Callable[[], None]) -> None:
        """Wait for any save under way, calling `keep_alive` meanwhile. May raise `SaveFailed`."""
        if self._pending is None:
            return
        while not futures.wait([self._pending], timeout=0.25).done:
            keep_alive()  # Slow storage must not look like a frozen rank.
        pending = self._pending
        self._pending = None
        pending.result()

    def close(self) -> None:
        """Wait for any save under way, and end the thread."""
        self._thread.shutdown()

    def write_now(self, step: int, contents: Contents) -> None:
        """Save `contents` at `step` on this thread, which holds the store's lock already."""
        self._write(step, contents, nullcontext())

    def _write(self, step: int, contents: Contents, lock: AbstractContextManager[object]) -> None:
        try:
            shards = [path for path in contents.optimizer_parts if path.exists()]
            size = contents.size + sum(path.stat().st_size for path in shards)
            with self._raising_save_failed(step, size), lock:
                self.store.save(step, contents)
                self.store.prune(self.config.keep_last, self.config.keep_best, contents.state)
        finally:
            self.delete_shards(step)

    @contextmanager
    def _raising_save_failed(self, step: int, size: int) -> Iterator[None]:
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
    """Copy the tensors to the host, where training cannot change them; None if memory is short."""
    if cgroups.available_bytes() < 3 * contents.size:
        return None
    try:
        return replace(
            contents,
            model=copy_to_host(contents.model),
            optimizer=copy_to_host(contents.optimizer),
            optional={name: copy_to_host(each) for name, each in contents.optional.items()},
        )
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
