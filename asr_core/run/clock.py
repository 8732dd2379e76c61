"""For how long the device has been at work."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from asr_core.system import threads

_SAMPLE_SECONDS = 0.01


class DeviceClock:
    """Counts the time for which the device works on the model.

    On a CPU that is all the time inside `running`. A GPU stands idle whenever the host has not
    yet launched its next kernel, and CUDA's events would count those gaps as work. So a thread
    asks `is_busy` a hundred times a second, which makes nothing wait.
    """

    def __init__(self, is_busy: Callable[[], bool] | None = None) -> None:
        self._is_running = self._is_closed = False
        self._seconds, self._busy_share = 0.0, 1.0
        self._samples: list[tuple[float, bool]] = []
        if is_busy:
            threads.start(lambda: self._sample(is_busy), "clock")

    @classmethod
    def of(cls, device: torch.device) -> "DeviceClock":
        if device.type != "cuda":
            return cls()
        stream = torch.cuda.current_stream(device)

        def is_busy() -> bool:
            torch.cuda.set_device(device)  # a thread begins on the first GPU
            return not stream.query()

        return cls(is_busy)

    @contextmanager
    def running(self) -> Iterator[None]:
        started, self._is_running = time.perf_counter(), True
        try:
            yield
        finally:
            self._is_running = False
            self._seconds += time.perf_counter() - started

    def take_seconds(self) -> float:
        """Those since the last call. Work too brief for a sample is taken to be like the last."""
        samples, self._samples = self._samples, []
        if samples:
            busy = sum(seconds for seconds, is_busy in samples if is_busy)
            self._busy_share = busy / sum(seconds for seconds, _ in samples)
        seconds, self._seconds = self._seconds, 0.0
        return seconds * self._busy_share

    def close(self) -> None:
        self._is_closed = True

    def _sample(self, is_busy: Callable[[], bool]) -> None:
        with suppress(RuntimeError):  # the main thread meets a fault of the GPU too, and reports it
            while not self._is_closed:
                # Each counts by its length, since a GPU with a full queue is slow to answer.
                started = time.perf_counter()
                time.sleep(_SAMPLE_SECONDS)
                if self._is_running:
                    answer = is_busy()
                    self._samples.append((time.perf_counter() - started, answer))
