"""Loader workers: forked processes that read and collate shares ahead of the trainer.

torch's DataLoader is not used. It raises from a signal handler when a worker dies, which can
strike in the middle of an optimizer step; it cannot name the file at fault; and it needs shared
memory, which containers are short of.
"""

import faulthandler
import multiprocessing
import os
import signal
import socket
import struct
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import NamedTuple

import torch

from asr_core.data.load import transport
from asr_core.data.load.loading import Loaded, StorageGone, load
from asr_core.data.load.plan import Item
from asr_core.data.load.reader import Reader
from asr_core.errors import Failed
from asr_core.system import processes, threads
from asr_core.system.oom import is_out_of_memory

_POLL_SECONDS = 0.25
_IDLE = -1
_MOST_LOSSES, _SHARES_TO_FORGET = 3, 10
_MOST_FOR_A_GPU, _MOST_FOR_A_CPU = 12, 2


class WorkerLost(Failed):
    """A loader worker died or froze."""


class _Bug(NamedTuple):
    traceback: str


_Reply = Loaded | _Bug | None  # None: the rank is to read the share itself


def default_count(device: torch.device, cores: int, threads: int) -> int:
    """As many as a rank with so many `cores` and `threads` has cores to spare for."""
    if multiprocessing.current_process().daemon:  # such as a pool's, which may have no children
        return 0
    if device.type == "cpu":
        return max(0, min(cores - threads, _MOST_FOR_A_CPU))
    return max(1, min(cores - 1, _MOST_FOR_A_GPU))  # one core keeps the GPU supplied with work


class Workers:
    """Reads the shares that it is told to follow, one in each worker.

    A thread receives the next share, and puts it on `device`, while the rank works on this one.
    Without `receives_ahead` it waits until the share is asked for, and so takes no memory before.

    This is only ever a head start: whatever `take` does not return, its caller reads itself.
    Start it before the model is built, or each worker holds on to a stale copy of the weights.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        count: int,
        timeout_seconds: float,
        device: torch.device,
        *,
        receives_ahead: bool = True,
    ) -> None:
        self.count = count
        self._readers, self._timeout_seconds = readers, timeout_seconds
        self._receives_ahead = receives_ahead
        self._idle = deque(_Worker(number, readers, timeout_seconds) for number in range(count))
        self._busy: deque[_Worker] = deque()
        self._source = 0
        self._shares: Iterator[Sequence[Item]] = iter(())
        self._arrival: futures.Future[_Reply] | None = None
        self._uploader = transport.Uploader(device) if device.type == "cuda" else None
        self._thread = threads.Pool(1, "receiver")
        if count:  # start it now: later there may be no room for a stack
            self._thread.submit(int).result()
        if self._uploader:  # a thread begins on the first GPU, and would take memory there
            self._thread.submit(torch.cuda.set_device, device).result()

    def follow(self, reader: Reader, shares: Iterator[Sequence[Item]]) -> None:
        """Go on with `shares`, from one of the readers, in place of those that are under way."""
        for worker in self._busy:
            worker.is_wanted.value = False
        self._source = [each is reader for each in self._readers].index(True)
        self._shares = shares
        self._request()

    def take(
        self, tick: Callable[[], None], on_replaced: Callable[[WorkerLost], None] = lambda _: None
    ) -> Loaded | None:
        """The next share. `tick` is called while waiting, and may raise to give up.

        A worker that is lost is replaced, unless that keeps happening to it.
        """
        while self._busy:
            worker = self._busy[0]
            is_wanted = worker.is_wanted.value
            try:
                reply = self._wait_for(worker, tick)
                worker.delivered()
            except WorkerLost as loss:
                if is_wanted and worker.keeps_getting_lost():
                    raise
                self._restart(worker)
                on_replaced(loss)
                if is_wanted:
                    self._arrival = None
                    worker.ask(*worker.request)
                    continue
                reply = None
            self._arrival = None
            self._idle.append(self._busy.popleft())
            self._request()
            if is_wanted and isinstance(reply, _Bug):
                message = f"Loader worker {worker.number} raised an error:\n{reply.traceback}"
                raise RuntimeError(message)
            if is_wanted and not isinstance(reply, _Bug):
                return reply
        return None

    def close(self) -> None:
        for worker in (*self._idle, *self._busy):
            worker.stop()
        self._thread.shutdown()

    def _request(self) -> None:
        while self._idle and (share := next(self._shares, None)) is not None:
            self._busy.append(self._idle.popleft())
            self._busy[-1].ask(self._source, share)
        if self._busy and self._receives_ahead and not self._arrival:
            self._arrival = self._thread.submit(self._receive, self._busy[0])

    def _receive(self, worker: "_Worker") -> _Reply:
        reply = transport.receive(worker.connection, pinned=self._uploader is not None)
        if self._uploader and isinstance(reply, Loaded) and (examples := reply.examples):
            reply.examples = examples.with_tensors(self._uploader.upload(examples.tensors))
        return reply

    def _wait_for(self, worker: "_Worker", tick: Callable[[], None]) -> _Reply:
        self._arrival = self._arrival or self._thread.submit(self._receive, worker)
        ticks, silence = worker.ticks.value, 0.0
        while not futures.wait([self._arrival], _POLL_SECONDS).done:
            tick()
            silence = silence + _POLL_SECONDS if worker.ticks.value == ticks else 0.0
            ticks = worker.ticks.value
            if silence >= self._timeout_seconds:
                raise worker.lost(f"has been frozen for {self._timeout_seconds:g} s")
        error = self._arrival.exception()
        if error and is_out_of_memory(error):
            self._restart(worker)  # half a message is left in the socket
            return None
        if isinstance(error, EOFError | OSError):
            raise worker.lost(worker.describe_exit()) from error
        return self._arrival.result()

    def _restart(self, worker: "_Worker") -> None:
        worker.stop()
        self._thread.submit(int).result()  # by then the thread has let go of the old socket
        worker.start()


class _Worker:
    def __init__(self, number: int, readers: Sequence[Reader], timeout_seconds: float) -> None:
        self.number, self._readers, self._timeout_seconds = number, readers, timeout_seconds
        self.request: tuple[int, Sequence[Item]] = 0, ()  # the reader's number, and the share
        self._losses = self._shares_since_loss = 0
        self._context = multiprocessing.get_context("fork")
        self._row = self._context.RawValue("q", _IDLE)  # what the worker is reading
        self.ticks = self._context.RawValue("q", 0)
        self.is_wanted = self._context.RawValue("b", False)
        self.start()

    def start(self) -> None:
        self.connection, theirs = socket.socketpair()
        for end in (self.connection, theirs):
            end.setblocking(True)  # whatever default a library has set
        # A request that is larger than the socket's buffer must not wait for a frozen worker.
        patience = struct.pack("ll", max(1, int(self._timeout_seconds / 4)), 0)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
        self._row.value = _IDLE
        self._process = self._context.Process(
            target=self._serve, args=(theirs, os.getpid()), daemon=True
        )
        self._process.start()
        # Also at exit, where Python would send SIGTERM, which a worker ignores, and wait for ever.
        self._kill = Finalize(self, self._process.kill, exitpriority=0)
        theirs.close()

    def stop(self) -> None:
        self._kill()
        with suppress(OSError):  # this wakes the thread, even if dead storage delays the kill
            self.connection.shutdown(socket.SHUT_RDWR)
        self._process.join(timeout=5)
        self.connection.close()

    def ask(self, source: int, share: Sequence[Item]) -> None:
        self.request, self.is_wanted.value = (source, share), True
        with suppress(ConnectionError, BlockingIOError):  # the wait for its reply finds it lost
            transport.send(self.connection, self.request)

    def delivered(self) -> None:
        self._shares_since_loss += 1
        if self._shares_since_loss >= _SHARES_TO_FORGET:
            self._losses = 0

    def keeps_getting_lost(self) -> bool:
        """Count a loss."""
        self._losses, self._shares_since_loss = self._losses + 1, 0
        return self._losses >= _MOST_LOSSES

    def describe_exit(self) -> str:
        self._process.join(timeout=5)
        return processes.describe_exit(self._process.exitcode)

    def lost(self, how: str) -> WorkerLost:
        row, manifest = self._row.value, self._readers[self.request[0]].manifest
        where = "" if row == _IDLE else f" while reading {manifest.audio_path(row)}"
        return WorkerLost(f"loader worker {self.number} (pid {self._process.pid}) {how}{where}")

    def _serve(self, connection: socket.socket, parent: int) -> None:
        processes.lift_memory_cap()
        faulthandler.disable()  # or its crash would be put down to the rank's accelerated path
        processes.die_with_parent(parent)
        for number in processes.STOP_SIGNALS:  # often sent to the whole job; the rank decides
            signal.signal(number, signal.SIG_IGN)
        torch.set_num_threads(1)
        self.connection.close()
        with suppress(EOFError, ConnectionError):
            while True:
                transport.send(connection, self._read(*transport.receive(connection)))

    def _read(self, source: int, share: Sequence[Item]) -> _Reply:
        def tick() -> None:
            self.ticks.value += 1

        def while_wanted() -> Iterator[Item]:
            for item in share:
                if self.is_wanted.value:
                    self._row.value = item.row
                    yield item

        try:
            return load(self._readers[source], while_wanted(), tick)
        except StorageGone:  # it may be back by the time that the rank looks for itself
            return None
        except Exception as error:
            return None if is_out_of_memory(error) else _Bug(traceback.format_exc())
        finally:
            self._row.value = _IDLE
