"""Ending the job when a rank is frozen, instead of waiting for it for ever."""

import sys
import threading
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from asr_core.distributed.group import Group
from asr_core.system import threads

_BEAT_SECONDS = 0.5
_HELD_UP, _FINE = b"!", b"."  # a heartbeat's last byte: has one collective outlasted the timeout?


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
        self._collective: float | None = None
        self._held_up = 0.0
        if group.size > 1:  # now, so that a disk which fills up later cannot silence it
            self._path(group.rank).write_bytes(uuid.uuid4().bytes + _FINE)
        self._closed = threading.Event()
        self._thread = threads.start(self._watch, "watchdog")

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
        while not self._closed.wait(_BEAT_SECONDS):
            with suppress(MemoryError, OSError):  # the main thread meets and reports these
                alive = self._ticks != ticks or self._group.is_waiting
                patience = self._group.patience
                ticks, stuck = self._ticks, 0.0 if alive else stuck + _BEAT_SECONDS / patience
                if stuck >= self._timeout_seconds:
                    verdict = _verdict(patience * self._timeout_seconds)
                    self._end(f"Rank {rank} is frozen: it {verdict}, at\n{_main_stack()}")
                if size > 1:
                    self._beat()
                    beat = self._heartbeat(neighbour)
                    heard, silent = beat, silent + _BEAT_SECONDS if beat == heard else 0.0
                    if silent >= self._timeout_seconds:
                        verdict = _verdict(self._timeout_seconds)
                        self._end(f"Rank {neighbour} is dead or frozen: it {verdict}.")
                    if rank == 0 and self._is_deadlock():
                        self._end(
                            f"All ranks have waited for each other for {self._timeout_seconds:g} "
                            "s. The network has failed, or they have called the trainer in "
                            f"different orders. Rank 0 is at\n{_main_stack()}"
                        )

    def _beat(self) -> None:
        before, self._collective = self._collective, self._group.in_collective_since
        is_same = before is not None and before == self._collective
        self._held_up = self._held_up + _BEAT_SECONDS if is_same else 0.0
        state = _HELD_UP if self._held_up >= self._timeout_seconds else _FINE
        path = self._path(self._group.rank)
        path.touch()
        with path.open("r+b") as file:  # in place, which also works on a full disk
            file.write(uuid.uuid4().bytes + state)

    def _is_deadlock(self) -> bool:
        """A rank may wait for a slow one for any time, but not all of them at once."""
        return all(self._heartbeat(rank).endswith(_HELD_UP) for rank in range(self._group.size))

    def _path(self, rank: int) -> Path:
        return self._folder / f"heartbeat-{rank}"

    def _heartbeat(self, rank: int) -> bytes:
        try:
            return self._path(rank).read_bytes()
        except OSError:
            return b""


def _verdict(seconds: float) -> str:
    return f"has shown no sign of life for {seconds:g} s"


def _main_stack() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return "".join(traceback.format_stack(frame, limit=4))
