"""Measuring the utilisation of the device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from asr_core.system import threads

_SAMPLE_SECONDS = 0.01


class DeviceClock:
    """A counter of the time for which the device works on the model.

    On a CPU that is all the time inside `running`. A GPU stands idle whenever the host has not yet
    launched its next kernel, and CUDA's events would count those gaps as work. So a thread polls
    `is_busy` a hundred times a second, which needs no synchronisation.
    """

    def __init__(self, is_busy: Callable[[], bool] | None = None) -> None:
        self._is_running = False
        self._is_closed = False
        self._seconds = 0.0
        self._busy_share = 1.0
        self._samples: list[tuple[float, bool]] = []
        if is_busy:
            threads.start(lambda: self._sample(is_busy), "clock")

    @classmethod
    def for_device(cls, device: torch.device) -> "DeviceClock":
        """Return a clock for `device`. On a GPU it watches the current stream."""
        if device.type != "cuda":
            return cls()
        stream = torch.cuda.current_stream(device)

        def is_busy() -> bool:
            torch.cuda.set_device(device)  # A new thread begins on the first GPU.
            return not stream.query()

        return cls(is_busy)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Mark a block in which the model runs."""
        started = time.perf_counter()
        self._is_running = True
        try:
            yield
        finally:
            self._is_running = False
            self._seconds += time.perf_counter() - started

    def take_seconds(self) -> float:
        """Return the busy time in seconds since the last call.

        Work that was too brief to be sampled is assumed to be as busy as the work before it.
        """
        samples = self._samples
        self._samples = []
        if samples:
            busy = sum(seconds for seconds, is_busy in samples if is_busy)
            self._busy_share = busy / sum(seconds for seconds, _ in samples)
        seconds = self._seconds
        self._seconds = 0.0
        return seconds * self._busy_share

    def close(self) -> None:
        """Stop the polling thread."""
        self._is_closed = True

    def _sample(self, is_busy: Callable[[], bool]) -> None:
        with suppress(RuntimeError):  # The main thread meets a GPU fault too, and reports it.
            while not self._is_closed:
                # A sample is weighted by its length, as a GPU with a full queue is slow to answer.
                started = time.perf_counter()
                time.sleep(_SAMPLE_SECONDS)
                if self._is_running:
                    answer = is_busy()
                    self._samples.append((time.perf_counter() - started, answer))
