"""Where Madam keeps its state: in stacks of one shape, so that one operation serves many tensors.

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

EMPTY = -1.0  # a slot of the history without a squared norm
# The scratch is a third of the parameters, within these bounds, or what the largest one needs.
_SCRATCH_SHARE, _LEAST_SCRATCH, _MOST_SCRATCH = 1 / 3, 1 << 22, 1 << 26
States = MutableMapping[Tensor, dict[str, Any]]


class Stack(NamedTuple):
    """Parameters of one kind. Each tensor has a row for each, which is its state of that name."""

    params: list[Tensor]
    step: Tensor  # this and the next two are on the CPU
    non_finite_steps: Tensor
    grad_norm_history: Tensor
    target_rms: Tensor  # it gets its value at the first step
    exp_avg: Tensor
    exp_avg_sq: Tensor

    def rows(self, start: int, stop: int) -> "Stack":
        if stop - start == len(self.params):
            return self
        return Stack(self.params[start:stop], *(each[start:stop] for each in self[1:]))


class Stacks:
    """Lays out an optimizer's state, which is by parameter, as views of stacks."""

    def __init__(self) -> None:
        self._stacks: list[Stack] = []
        self._places: dict[int, tuple[int, int]] = {}  # stack and row, by the parameter's id
        self._entries: list[Any] = []
        self._scratch: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def add(self, states: States, params: Sequence[Tensor], history_slots: int) -> None:
        """Give each of `params` a row, unless it has one. State that it has moves there."""
        if list(map(id, _entries_of(states))) != list(map(id, self._entries)):
            # The state has been edited from outside, so the stacks may no longer hold it.
            self._stacks, self._places = [], {}
        kinds: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for param in params:
            if id(param) not in self._places:
                kinds[param.shape, param.dtype, param.device][id(param)] = param
        if not kinds:
            return
        self._entries = []  # or the state that moves would be held twice
        share = int(_SCRATCH_SHARE * sum(map(torch.numel, params)))
        budget = min(max(share, _LEAST_SCRATCH), _MOST_SCRATCH)
        for (shape, _, _), kind in kinds.items():
            alike, most = list(kind.values()), max(1, budget // sum(_scratch_sizes(shape)))
            size = math.ceil(len(alike) / math.ceil(len(alike) / most))
            for start in range(0, len(alike), size):
                self._add_stack(states, alike[start : start + size], history_slots)
        self._entries = list(_entries_of(states))

    def of(self, params: Iterable[Tensor]) -> Iterator[Stack]:
        """The rows of `params`, as the fewest slices whose members have made as many steps."""
        chosen: dict[int, set[int]] = defaultdict(set)
        for number, row in map(self._places.__getitem__, map(id, params)):
            chosen[number].add(row)
        for number, rows in chosen.items():
            stack = self._stacks[number]
            steps = stack.step.tolist()
            joined = {row for row in rows if row - 1 in rows and steps[row - 1] == steps[row]}
            stops = sorted(row + 1 for row in rows if row + 1 not in joined)
            yield from map(stack.rows, sorted(rows - joined), stops)

    def scratch(self, stack: Stack) -> Sequence[Tensor]:
        """Flat buffers for the stack's weights, noise and denominator, and for the shrinkage."""
        like = stack.exp_avg
        sizes = [len(like) * size for size in _scratch_sizes(like.shape[1:])]
        kind = like.device, like.dtype
        if kind not in self._scratch or len(self._scratch[kind]) < sum(sizes):
            self._scratch.pop(kind, None)
            self._scratch[kind] = like.new_empty(sum(sizes))
        return self._scratch[kind][: sum(sizes)].split(sizes)

    def _add_stack(self, states: States, params: list[Tensor], history_slots: int) -> None:
        count, first = len(params), params[0]
        wide = torch.promote_types(first.dtype, torch.float32)
        stack = Stack(
            params,
            step=torch.zeros(count, dtype=torch.int64, device="cpu"),
            non_finite_steps=torch.zeros(count, dtype=torch.int64, device="cpu"),
            grad_norm_history=torch.full(
                (count, history_slots), EMPTY, dtype=torch.float64, device="cpu"
            ),
            target_rms=first.new_zeros(count, dtype=wide),
            exp_avg=first.new_zeros((count, *first.shape), dtype=wide),
            exp_avg_sq=first.new_zeros((count, *first.shape), dtype=wide),
        )
        self.scratch(stack)
        for row, param in enumerate(params):
            state = {name: getattr(stack, name)[row] for name in Stack._fields[1:]}
            if known := states.setdefault(param, {}):
                for name, entry in state.items():
                    entry.copy_(known[name])
            known.update(state)
            self._places[id(param)] = len(self._stacks), row
        self._stacks.append(stack)


def _entries_of(states: States) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, states.values()))


def _scratch_sizes(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape)] * 3 + spare_sizes(shape)
