"""Loader workers: forked processes that read and collate shares ahead of the trainer.

torch's DataLoader is not used. It raises from a signal handler when a worker dies, which can
happen in the middle of an optimizer step; it cannot name the file at fault; and it needs shared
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
_MAX_FAILURES = 3  # of one worker
_SHARES_TO_RESET_FAILURES = 10
_MAX_WORKERS_FOR_GPU = 12
_MAX_WORKERS_FOR_CPU = 2


class WorkerLost(Failed):
    """A loader worker died or froze."""


class _Traceback(NamedTuple):
    text: str


_Reply = Loaded | _Traceback | None  # None tells the rank to read the share itself.


def default_num_workers(device: torch.device, cores: int, threads: int) -> int:
    """Return the number of workers for a rank on `device` that runs `threads` on its `cores`."""
    if multiprocessing.current_process().daemon:  # A daemon may have no children.
        return 0
    if device.type == "cpu":
        return max(0, min(cores - threads, _MAX_WORKERS_FOR_CPU))
    return max(1, min(cores - 1, _MAX_WORKERS_FOR_GPU))  # One core launches the GPU's work.


class Workers:
    """A pool of processes that read upcoming shares, one in each worker.

    A share is one rank's part of an update. The pool is only ever a head start: whatever `take`
    does not return, its caller reads itself. Start it before the model is built, or each worker
    holds on to a stale copy of the weights.

    Args:
        readers: The readers of all sets that will be followed.
        count: The number of workers, which may be 0.
        timeout_seconds: A worker that makes no progress for this long is replaced.
        device: Where the shares are put.
        receives_ahead: Let a thread receive the next share while the rank works on this one.
            Otherwise it waits until the share is asked for, and so takes no memory before.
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
        self._readers = readers
        self._timeout_seconds = timeout_seconds
        self._receives_ahead = receives_ahead
        self._idle = deque(_Worker(number, readers, timeout_seconds) for number in range(count))
        self._busy: deque[_Worker] = deque()
        self._reader_index = 0
        self._shares: Iterator[Sequence[Item]] = iter(())
        self._next_reply: futures.Future[_Reply] | None = None
        self._uploader = transport.Uploader(device) if device.type == "cuda" else None
        self._thread = threads.Pool(1, "receiver")
        if count:  # The thread is started now, as later there may be no memory for its stack.
            self._thread.submit(int).result()
        if self._uploader:  # A thread begins on the first GPU, and would take memory there.
            self._thread.submit(torch.cuda.set_device, device).result()

    def follow(self, reader: Reader, shares: Iterator[Sequence[Item]]) -> None:
        """Read `shares` with `reader` from now on, and drop those that are under way."""
        for worker in self._busy:
            worker.is_wanted.value = False
        self._reader_index = [known is reader for known in self._readers].index(True)
        self._shares = shares
        self._send_requests()

    def take(
        self,
        heartbeat: Callable[[], None],
        on_replaced: Callable[[WorkerLost], None] = lambda _: None,
    ) -> Loaded | None:
        """Return the next share, or None if the caller has to read it itself.

        Args:
            heartbeat: Is called while waiting, and may raise to give up.
            on_replaced: Is called when a worker has died or frozen, and has been replaced.

        Raises:
            WorkerLost: If that keeps happening to the same worker.
        """
        while self._busy:
            worker = self._busy[0]
            is_wanted = worker.is_wanted.value
            try:
                reply = self._wait_for(worker, heartbeat)
                worker.record_success()
            except WorkerLost as error:
                if is_wanted and worker.record_failure():
                    raise
                self._restart(worker)
                on_replaced(error)
                if is_wanted:
                    self._next_reply = None
                    worker.send_request(*worker.request)
                    continue
                reply = None
            self._next_reply = None
            self._idle.append(self._busy.popleft())
            self._send_requests()
            if not is_wanted:
                continue
            if isinstance(reply, _Traceback):
                message = f"Loader worker {worker.number} raised an error:\n{reply.text}"
                raise RuntimeError(message)
            return reply
        return None

    def close(self) -> None:
        """Kill the workers, and stop the thread that receives from them."""
        for worker in (*self._idle, *self._busy):
            worker.stop()
        self._thread.shutdown()

    def _send_requests(self) -> None:
        while self._idle and (share := next(self._shares, None)) is not None:
            worker = self._idle.popleft()
            self._busy.append(worker)
            worker.send_request(self._reader_index, share)
        if self._busy and self._receives_ahead and not self._next_reply:
            self._next_reply = self._thread.submit(self._receive, self._busy[0])

    def _receive(self, worker: "_Worker") -> _Reply:
        reply = transport.receive(worker.connection, pinned=self._uploader is not None)
        if self._uploader and isinstance(reply, Loaded) and reply.examples:
            uploaded = self._uploader.upload(reply.examples.tensors)
            reply.examples = reply.examples.with_tensors(uploaded)
        return reply

    def _wait_for(self, worker: "_Worker", heartbeat: Callable[[], None]) -> _Reply:
        self._next_reply = self._next_reply or self._thread.submit(self._receive, worker)
        last_progress = worker.progress.value
        stalled_seconds = 0.0
        while not futures.wait([self._next_reply], _POLL_SECONDS).done:
            heartbeat()
            progress = worker.progress.value
            stalled_seconds = stalled_seconds + _POLL_SECONDS if progress == last_progress else 0.0
            last_progress = progress
            if stalled_seconds >= self._timeout_seconds:
                raise worker.make_error(f"has been frozen for {self._timeout_seconds:g} s")
        error = self._next_reply.exception()
        if error and is_out_of_memory(error):
            self._restart(worker)  # Half a message is left in the socket.
            return None
        if isinstance(error, EOFError | OSError):
            raise worker.make_error(worker.describe_exit()) from error
        return self._next_reply.result()

    def _restart(self, worker: "_Worker") -> None:
        worker.stop()
        self._thread.submit(int).result()  # By then the thread has let go of the old socket.
        worker.start()


class _Worker:
    """One worker process, as the rank sees it. `_serve` is what runs in the process."""

    def __init__(self, number: int, readers: Sequence[Reader], timeout_seconds: float) -> None:
        self.number = number
        self._readers = readers
        self._timeout_seconds = timeout_seconds
        self.request: tuple[int, Sequence[Item]] = 0, ()  # the reader's number, and the share
        self._failures = 0
        self._shares_since_failure = 0
        self._context = multiprocessing.get_context("fork")
        self._row = self._context.RawValue("q", _IDLE)  # what the worker is reading
        self.progress = self._context.RawValue("q", 0)
        self.is_wanted = self._context.RawValue("b", False)
        self.start()

    def start(self) -> None:
        self.connection, child_end = socket.socketpair()
        for end in (self.connection, child_end):
            end.setblocking(True)  # A library may have set another default.
        # A request that is larger than the socket's buffer must not wait for a frozen worker.
        send_timeout = struct.pack("ll", max(1, int(self._timeout_seconds / 4)), 0)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, send_timeout)
        self._row.value = _IDLE
        self._process = self._context.Process(
            target=self._serve, args=(child_end, os.getpid()), daemon=True
        )
        self._process.start()
        # This also runs at exit, where Python would send the ignored SIGTERM and wait for ever.
        self._kill = Finalize(self, self._process.kill, exitpriority=0)
        child_end.close()

    def stop(self) -> None:
        self._kill()
        with suppress(OSError):  # This wakes the thread, even if dead storage delays the kill.
            self.connection.shutdown(socket.SHUT_RDWR)
        self._process.join(timeout=5)
        self.connection.close()

    def send_request(self, reader_index: int, share: Sequence[Item]) -> None:
        self.request = (reader_index, share)
        self.is_wanted.value = True
        with suppress(ConnectionError, BlockingIOError):  # Waiting for its reply finds it lost.
            transport.send(self.connection, self.request)

    def record_success(self) -> None:
        self._shares_since_failure += 1
        if self._shares_since_failure >= _SHARES_TO_RESET_FAILURES:
            self._failures = 0

    def record_failure(self) -> bool:
        """Count a death or a freeze, and return True if there have been too many of late."""
        self._failures = self._failures + 1
        self._shares_since_failure = 0
        return self._failures >= _MAX_FAILURES

    def describe_exit(self) -> str:
        self._process.join(timeout=5)
        return processes.describe_exit(self._process.exitcode)

    def make_error(self, description: str) -> WorkerLost:
        row = self._row.value
        manifest = self._readers[self.request[0]].manifest
        where = "" if row == _IDLE else f" while reading {manifest.audio_path(row)}"
        return WorkerLost(
            f"loader worker {self.number} (pid {self._process.pid}) {description}{where}"
        )

    def _serve(self, connection: socket.socket, parent: int) -> None:
        processes.lift_memory_cap()
        faulthandler.disable()  # Otherwise a crash would be blamed on the accelerated path.
        processes.die_with_parent(parent)
        for number in processes.STOP_SIGNALS:  # They often go to the whole job. The rank decides.
            signal.signal(number, signal.SIG_IGN)
        torch.set_num_threads(1)
        self.connection.close()
        with suppress(EOFError, ConnectionError):
            while True:
                transport.send(connection, self._read(*transport.receive(connection)))

    def _read(self, reader_index: int, share: Sequence[Item]) -> _Reply:
        def heartbeat() -> None:
            self.progress.value += 1

        def while_wanted() -> Iterator[Item]:
            for item in share:
                if self.is_wanted.value:
                    self._row.value = item.row
                    yield item

        try:
            return load(self._readers[reader_index], while_wanted(), heartbeat)
        except StorageGone:  # It may be back by the time that the rank looks for itself.
            return None
        except Exception as error:
            return None if is_out_of_memory(error) else _Traceback(traceback.format_exc())
        finally:
            self._row.value = _IDLE
