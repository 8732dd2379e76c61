"""An optimizer's step as a replay. What changes from step to step goes in as a tensor."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from asr_core.accelerate.graphs import Work, recorder_for
from asr_core.optim import madam
from asr_core.optim.madam import Madam
from asr_core.system.oom import is_out_of_memory

_MOST_FORMS = 8


class ReplayedStep:
    """For Madam and the fused Adams, and gradients that are known to be finite.

    A form of step is run the first time, recorded the second and then replayed, with the same
    result each way. Make a new one after any step that has gone past this.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device, *, tf32: bool) -> None:
        self._optimizer, self._device, self._tf32 = optimizer, device, tf32
        self._numbers: dict[Hashable, Tensor] = {}
        self._replays: dict[Hashable, Work] = {}
        self._planner = madam.Planner(optimizer) if isinstance(optimizer, Madam) else None

    @torch.no_grad()
    def __call__(self, touched: int) -> None:
        form: Hashable = touched
        work: Callable[[Tensor], None] = self._step_adam
        values: Sequence[Sequence[float]]
        if self._planner:
            moves, values = self._planner.next_step(touched)
            form = touched, *((len(move.stack.params), move.form) for move in moves)
            work = partial(self._step_madam, moves)
        else:
            values = [[group["lr"]] for group in self._optimizer.param_groups]
        numbers = torch.tensor(values, dtype=torch.float64 if self._planner else torch.float32)
        if self._device.type == "cuda":
            numbers = numbers.pin_memory()
        if form not in self._numbers:
            numbers = numbers.to(self._device, non_blocking=True)
            if len(self._numbers) < _MOST_FORMS:
                self._numbers[form] = numbers
            return work(numbers)
        numbers = self._numbers[form].copy_(numbers, non_blocking=True)
        if form in self._replays:
            self._replays[form]()
        else:
            self._record(form, partial(work, numbers))
        return None

    def _record(self, form: Hashable, work: Callable[[], None]) -> None:
        def without_results() -> list[Tensor]:
            work()
            return []

        try:
            self._replays[form] = recorder_for(self._device).record(without_results)
        except Exception as error:
            if self._device.type != "cuda" or not is_out_of_memory(error):
                raise
            work()  # a capture that has failed has run nothing

    def _step_madam(self, moves: list[madam.Move], numbers: Tensor) -> None:
        assert self._planner
        with _tf32(self._tf32):
            for move, row in zip(moves, numbers, strict=True):
                self._planner.carry_out(move, row)

    def _step_adam(self, rates: Tensor) -> None:
        is_capturing = rates.is_cuda and torch.cuda.is_current_stream_capturing()
        with ExitStack() as stack:
            for group, (rate,) in zip(self._optimizer.param_groups, rates, strict=True):
                stack.callback(group.update, lr=group["lr"], capturable=group["capturable"])
                group.update(lr=rate, capturable=is_capturing)
            self._optimizer.step()


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, allowed or matmul.allow_tf32
    try:
        yield
    finally:
        matmul.allow_tf32 = before
