"""Madam's state, stacked by shape so that one operation serves many tensors.

The parameters themselves stay where they are. A step copies a stack of them into scratch memory,
which is allocated with the state, and copies the result back.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr_core.optim.shrinkage import spare_sizes

EMPTY = -1.0  # the value of an unused slot in the history of squared norms
# The scratch is a third of the parameters, within these bounds, or what the largest one needs.
_SCRATCH_SHARE = 1 / 3
_MIN_SCRATCH = 1 << 22  # elements
_MAX_SCRATCH = 1 << 26
States = MutableMapping[Tensor, dict[str, Any]]


class Stack(NamedTuple):
    """Parameters of one shape, dtype and device, with their state.

    Each tensor has a row for each parameter. The field names are the keys of the stored state.
    """

    params: list[Tensor]
    step: Tensor  # This and the next two are on the CPU.
    non_finite_steps: Tensor
    grad_norm_history: Tensor
    target_rms: Tensor  # It gets its value at the first step.
    exp_avg: Tensor
    exp_avg_sq: Tensor

    def rows(self, start: int, stop: int) -> "Stack":
        """Return a view of the rows from `start` up to `stop`."""
        if stop - start == len(self.params):
            return self
        return Stack(self.params[start:stop], *(each[start:stop] for each in self[1:]))


class Stacks:
    """The storage behind an optimizer's state, whose entries are views of its stacks."""

    def __init__(self) -> None:
        self._stacks: list[Stack] = []
        self._locations: dict[int, tuple[int, int]] = {}  # stack and row, by the parameter's id
        self._entries: list[Any] = []
        self._scratch: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def add(self, states: States, params: Sequence[Tensor], history_slots: int) -> None:
        """Give each of `params` a row unless it has one, and move its entry of `states` there.

        `history_slots` is the number of gradient norms that the limiter remembers.
        """
        if list(map(id, _iterate_entries(states))) != list(map(id, self._entries)):
            # The state has been edited from outside, so the stacks may no longer hold it.
            self._stacks = []
            self._locations = {}
        kinds: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for param in params:
            if id(param) not in self._locations:
                kinds[param.shape, param.dtype, param.device][id(param)] = param
        if not kinds:
            return
        self._entries = []  # Otherwise the state that moves would be held twice.
        share = int(_SCRATCH_SHARE * sum(map(torch.numel, params)))
        budget = min(max(share, _MIN_SCRATCH), _MAX_SCRATCH)
        for (shape, _, _), kind in kinds.items():
            alike = list(kind.values())
            max_rows = max(1, budget // sum(_scratch_sizes(shape)))
            stack_count = math.ceil(len(alike) / max_rows)
            size = math.ceil(len(alike) / stack_count)
            for start in range(0, len(alike), size):
                self._add_stack(states, alike[start : start + size], history_slots)
        self._entries = list(_iterate_entries(states))

    def select(self, params: Iterable[Tensor]) -> Iterator[Stack]:
        """Yield the rows of `params`, as the fewest slices whose members have equal step counts."""
        chosen: dict[int, set[int]] = defaultdict(set)
        for param in params:
            number, row = self._locations[id(param)]
            chosen[number].add(row)
        for number, rows in chosen.items():
            stack = self._stacks[number]
            steps = stack.step.tolist()
            # These rows continue the slice of the row before them.
            joined = {row for row in rows if row - 1 in rows and steps[row - 1] == steps[row]}
            stops = sorted(row + 1 for row in rows if row + 1 not in joined)
            for start, stop in zip(sorted(rows - joined), stops, strict=True):
                yield stack.rows(start, stop)

    def scratch(self, stack: Stack) -> Sequence[Tensor]:
        """Return six flat buffers for `stack`: weights, noise, denominator, and three spares."""
        like = stack.exp_avg
        sizes = [len(like) * size for size in _scratch_sizes(like.shape[1:])]
        kind = like.device, like.dtype
        if kind not in self._scratch or len(self._scratch[kind]) < sum(sizes):
            self._scratch.pop(kind, None)
            self._scratch[kind] = like.new_empty(sum(sizes))
        return self._scratch[kind][: sum(sizes)].split(sizes)

    def _add_stack(self, states: States, params: list[Tensor], history_slots: int) -> None:
        count = len(params)
        first = params[0]
        dtype = torch.promote_types(first.dtype, torch.float32)
        stack = Stack(
            params,
            step=torch.zeros(count, dtype=torch.int64, device="cpu"),
            non_finite_steps=torch.zeros(count, dtype=torch.int64, device="cpu"),
            grad_norm_history=torch.full(
                (count, history_slots), EMPTY, dtype=torch.float64, device="cpu"
            ),
            target_rms=first.new_zeros(count, dtype=dtype),
            exp_avg=first.new_zeros((count, *first.shape), dtype=dtype),
            exp_avg_sq=first.new_zeros((count, *first.shape), dtype=dtype),
        )
        self.scratch(stack)
        for row, param in enumerate(params):
            state = {name: getattr(stack, name)[row] for name in Stack._fields[1:]}
            known = states.setdefault(param, {})
            if known:
                for name, entry in state.items():
                    entry.copy_(known[name])
            known.update(state)
            self._locations[id(param)] = len(self._stacks), row
        self._stacks.append(stack)


def _iterate_entries(states: States) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, states.values()))


def _scratch_sizes(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape)] * 3 + spare_sizes(shape)
