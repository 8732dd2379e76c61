"""Loader workers: forked processes that read items ahead of the trainer.

torch's DataLoader is not used. It raises from a signal handler when a worker dies, which can
strike in the middle of an optimizer step; it cannot name the file at fault; and it needs shared
memory, which containers are short of.
"""

import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from asr_core import processes
from asr_core.data.batch import Example
from asr_core.data.plan import Item
from asr_core.data.reader import Reader, Unreadable
from asr_core.errors import Failed
from asr_core.oom import is_out_of_memory

Loaded = dict[Item, Example | Unreadable]
_POLL_SECONDS = 0.25
_IDLE = -1


class WorkerLost(Failed):
    """A loader worker died or froze."""


class Workers:
    """Reads the shares that it is told to follow, one in each worker.

    This is only ever a head start: whatever `take` does not return, its caller reads itself.
    Start it before the model is built, or each worker holds on to a stale copy of the weights.
    """

    def __init__(self, reader: Reader, count: int, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._idle = deque(_Worker(number, reader) for number in range(count))
        self._busy: deque[_Worker] = deque()
        self._shares: Iterator[Sequence[Item]] = iter(())

    def follow(self, shares: Iterator[Sequence[Item]]) -> None:
        while self._busy:
            self._busy[0].restart()
            self._idle.append(self._busy.popleft())
        self._shares = shares
        self._request()

    def take(self, tick: Callable[[], None]) -> Loaded:
        """The next share. `tick` is called while waiting, and may raise to give up."""
        if not self._busy:
            return {}
        loaded = self._busy[0].receive(self._timeout_seconds, tick)
        self._idle.append(self._busy.popleft())
        self._request()
        return loaded

    def close(self) -> None:
        for worker in (*self._idle, *self._busy):
            worker.stop()

    def _request(self) -> None:
        while self._idle and (share := next(self._shares, None)) is not None:
            self._busy.append(self._idle.popleft())
            self._busy[-1].send(share)


class _Worker:
    def __init__(self, number: int, reader: Reader) -> None:
        self._number = number
        self._reader = reader
        self._context = multiprocessing.get_context("fork")
        self._row = self._context.RawValue("q", _IDLE)  # what the worker is reading
        self._ticks = self._context.RawValue("q", 0)
        self._start()

    def restart(self) -> None:
        self.stop()
        self._start()

    def stop(self) -> None:
        self._process.kill()
        self._process.join(timeout=5)
        self._connection.close()

    def send(self, share: Sequence[Item]) -> None:
        with suppress(ConnectionError):  # `receive` reports a dead worker
            self._connection.send(share)

    def receive(self, timeout_seconds: float, tick: Callable[[], None]) -> Loaded:
        ticks, silence = self._ticks.value, 0.0
        while not self._connection.poll(_POLL_SECONDS):
            tick()
            silence = silence + _POLL_SECONDS if self._ticks.value == ticks else 0.0
            ticks = self._ticks.value
            if silence >= timeout_seconds:
                raise self._lost(f"has been frozen for {timeout_seconds:g} s")
        try:
            reply: Loaded | str = self._connection.recv()
        except (EOFError, OSError) as error:
            self._process.join(timeout=5)
            raise self._lost(processes.describe_exit(self._process.exitcode)) from error
        except MemoryError:
            self.restart()  # half a message may be left in the pipe
            return {}
        if isinstance(reply, str):
            raise RuntimeError(f"Loader worker {self._number} raised an error:\n{reply}")
        return reply

    def _lost(self, how: str) -> WorkerLost:
        row = self._row.value
        where = "" if row == _IDLE else f" while reading {self._reader.manifest.audio_path(row)}"
        return WorkerLost(f"loader worker {self._number} (pid {self._process.pid}) {how}{where}")

    def _start(self) -> None:
        self._connection, theirs = self._context.Pipe()
        self._process = self._context.Process(
            target=self._serve, args=(theirs, os.getpid()), daemon=True
        )
        self._process.start()
        theirs.close()

    def _serve(self, connection: Connection, parent: int) -> None:
        processes.lift_memory_cap()
        processes.die_with_parent(parent)
        for number in processes.STOP_SIGNALS:  # often sent to the whole job; the rank decides
            signal.signal(number, signal.SIG_IGN)
        torch.set_num_threads(1)
        self._connection.close()
        with suppress(EOFError, ConnectionError):
            while True:
                connection.send(self._read(connection.recv()))

    def _read(self, share: Sequence[Item]) -> Loaded | str:
        def tick() -> None:
            self._ticks.value += 1

        loaded: Loaded = {}
        try:
            for item in share:
                self._row.value = item.row
                tick()
                loaded[item] = result = self._reader.read(item, tick)
                if isinstance(result, Unreadable) and result.storage_gone:
                    break  # or each further file would be retried for as long
        except Exception as error:
            return {} if is_out_of_memory(error) else traceback.format_exc()
        finally:
            self._row.value = _IDLE
        return loaded
