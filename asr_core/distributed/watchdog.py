"""Ending the job when a rank is frozen, instead of waiting for it for ever."""

import sys
import threading
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from asr_core.distributed.group import Group

_BEAT_SECONDS = 0.5


class Watchdog:
    """A thread that watches this rank's progress and the next rank's heartbeat file.

    It counts its own beats rather than the clock, so a job suspended as a whole is not frozen.
    """

    def __init__(
        self, folder: Path, group: Group, timeout_seconds: float, end: Callable[[str], None]
    ) -> None:
        self._folder, self._group, self._end = folder, group, end
        self._timeout_seconds = timeout_seconds
        self._ticks = 0
        if group.size > 1:  # now, so that a disk which fills up later cannot silence it
            self._path(group.rank).write_text(uuid.uuid4().hex)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def tick(self) -> None:
        """A sign of life from the main thread."""
        self._ticks += 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=5)

    def silent_ranks(self) -> list[int]:
        """The other ranks whose heart has stopped. It takes a few beats to tell."""
        others = [rank for rank in range(self._group.size) if rank != self._group.rank]
        before = [self._heartbeat(rank) for rank in others]
        self._closed.wait(4 * _BEAT_SECONDS)
        return [r for r, beat in zip(others, before, strict=True) if self._heartbeat(r) == beat]

    def _watch(self) -> None:
        rank, size = self._group.rank, self._group.size
        neighbour = (rank + 1) % size
        ticks, heard, stuck, silent = -1, b"", 0.0, 0.0
        verdict = f"has shown no sign of life for {self._timeout_seconds:g} s"
        while not self._closed.wait(_BEAT_SECONDS):
            with suppress(MemoryError, OSError):  # the main thread meets and reports these
                alive = self._ticks != ticks or self._group.is_waiting
                ticks, stuck = self._ticks, 0.0 if alive else stuck + _BEAT_SECONDS
                if stuck >= self._timeout_seconds:
                    self._end(f"Rank {rank} is frozen: it {verdict}, at\n{_main_stack()}")
                if size > 1:
                    # Overwritten in place, which also works on a full disk.
                    self._path(rank).touch()
                    with self._path(rank).open("r+") as file:
                        file.write(uuid.uuid4().hex)
                    beat = self._heartbeat(neighbour)
                    heard, silent = beat, silent + _BEAT_SECONDS if beat == heard else 0.0
                    if silent >= self._timeout_seconds:
                        self._end(f"Rank {neighbour} is dead or frozen: it {verdict}.")

    def _path(self, rank: int) -> Path:
        return self._folder / f"heartbeat-{rank}"

    def _heartbeat(self, rank: int) -> bytes:
        try:
            return self._path(rank).read_bytes()
        except OSError:
            return b""


def _main_stack() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return "".join(traceback.format_stack(frame, limit=4))
