"""An optimizer's step as a graph. What changes from step to step goes in as a tensor."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from asr_core.accelerate.graphs import Work, make_recorder
from asr_core.optim import madam
from asr_core.optim.madam import Madam
from asr_core.system.oom import is_out_of_memory

REPLAYABLE = Madam | torch.optim.Adam | torch.optim.AdamW
_MAX_VARIANTS = 8


class ReplayedStep:
    """The step of Madam or of a fused Adam, for gradients that are known to be finite.

    A variant of the step is run eagerly the first time, captured the second, and replayed after
    that, with the same result each way. Make a new instance after any step that has bypassed this
    one.

    Args:
        optimizer: The optimizer.
        device: The device of its parameters.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._device = device
        self._scalars: dict[Hashable, Tensor] = {}
        self._replays: dict[Hashable, Work] = {}
        self._planner = madam.Planner(optimizer) if isinstance(optimizer, Madam) else None

    @torch.no_grad()
    def __call__(self, touched: int) -> None:
        """Step the parameters that have had a gradient, as the bits of `touched` mark them."""
        variant: Hashable = touched
        work: Callable[[Tensor], None] = self._step_adam
        values: Sequence[Sequence[float]]
        if self._planner:
            moves, values = self._planner.next_step(touched)
            variant = touched, *((len(move.stack.params), move.kind) for move in moves)
            work = partial(self._step_madam, moves)
        else:
            values = [[group["lr"]] for group in self._optimizer.param_groups]
        scalars = torch.tensor(values, dtype=torch.float64 if self._planner else torch.float32)
        if self._device.type == "cuda":
            scalars = scalars.pin_memory()
        if variant not in self._scalars:
            scalars = scalars.to(self._device, non_blocking=True)
            if len(self._scalars) < _MAX_VARIANTS:
                self._scalars[variant] = scalars
            work(scalars)
            return
        scalars = self._scalars[variant].copy_(scalars, non_blocking=True)
        if variant in self._replays:
            self._replays[variant]()
        else:
            self._capture(variant, partial(work, scalars))

    def _capture(self, variant: Hashable, work: Callable[[], None]) -> None:
        def without_results() -> list[Tensor]:
            work()
            return []

        try:
            self._replays[variant] = make_recorder(self._device).capture(without_results)
        except Exception as error:
            if self._device.type != "cuda" or not is_out_of_memory(error):
                raise
            work()  # A capture that has failed has run nothing.

    def _step_madam(self, moves: list[madam.StackUpdate], scalars: Tensor) -> None:
        assert self._planner
        for move, row in zip(moves, scalars, strict=True):
            self._planner.apply(move, row)

    def _step_adam(self, rates: Tensor) -> None:
        is_capturing = rates.is_cuda and torch.cuda.is_current_stream_capturing()
        with ExitStack() as stack:
            for group, (rate,) in zip(self._optimizer.param_groups, rates, strict=True):
                stack.callback(group.update, lr=group["lr"], capturable=group["capturable"])
                group.update(lr=rate, capturable=is_capturing)
            self._optimizer.step()
