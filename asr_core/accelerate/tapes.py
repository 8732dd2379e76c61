"""A CPU's form of a CUDA graph: the list of operations that some work has dispatched.

It freezes all that a graph would, so a CPU can try out all that the trainer does with graphs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary


@dataclass(frozen=True)
class _Slot:
    """A tensor that an operation has made. All others are held as they are."""

    number: int


class _Step(NamedTuple):
    operation: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    made: list[int]
    ended: set[int]  # the slots that nothing reads after this


@dataclass
class Tapes:
    _slots: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    _numbers: Iterator[int] = field(default_factory=count)
    _last_use: dict[int, _Step] = field(default_factory=dict)
    _values: dict[int, Tensor] = field(default_factory=dict)

    def rehearse(self, work: Callable[[], object]) -> None:
        """Nothing needs setting up."""

    def record(self, work: Callable[[], Sequence[Tensor]]) -> Callable[[], Sequence[Tensor]]:
        steps: list[_Step] = []
        with _Listener(lambda *call: steps.append(self._step(*call))):
            results = [each.detach() for each in work()]
        slots = [self._slots[each] for each in results]
        for slot in slots:
            self._last_use.pop(slot.number).ended.remove(slot.number)

        def replay() -> Sequence[Tensor]:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for operation, args, kwargs, made, ended in steps:
                    options = {name: self._filled(x) for name, x in kwargs.items()}
                    result = operation(*self._filled(args), **options)
                    self._values.update(zip(made, _tensors(result), strict=True))
                    for number in ended:
                        del self._values[number]
            return self._filled(slots)

        return replay

    def _step(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> _Step:
        used: list[int] = []

        def blanked(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return list(map(blanked, x))
            if isinstance(x, Tensor) and (slot := self._slots.get(x)):
                used.append(slot.number)
                return slot
            return x

        step = _Step(
            operation, blanked(args), {k: blanked(x) for k, x in kwargs.items()}, [], set()
        )
        given = {id(x) for x in _tensors([args, list(kwargs.values())])}
        for tensor in _tensors(result):
            step.made.append(number := next(self._numbers))
            if id(tensor) not in given:  # else the operation was in place
                self._slots[tensor] = _Slot(number)
        for number in (*used, *step.made):
            if last := self._last_use.get(number):
                last.ended.remove(number)
            self._last_use[number] = step
            step.ended.add(number)
        return step

    def _filled(self, x: Any) -> Any:
        if type(x) is list:
            return list(map(self._filled, x))
        return self._values[x.number] if type(x) is _Slot else x


class _Listener(TorchDispatchMode):
    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "profiler":
            self._note(func, args, kwargs or {}, result)
        return result


def _tensors(x: Any) -> list[Tensor]:
    if isinstance(x, list | tuple):
        return [tensor for each in x for tensor in _tensors(each)]
    return [x] if isinstance(x, Tensor) else []
