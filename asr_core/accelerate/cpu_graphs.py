"""A CPU's stand-in for a CUDA graph: the list of operations that some work has dispatched.

It freezes all that a graph would, so a CPU can test all that the trainer does with graphs.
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
    """The placeholder of a tensor that an operation has made. All others are held as they are."""

    number: int


class _Step(NamedTuple):
    operation: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    outputs: list[int]  # the slots that it writes
    freed: set[int]  # the slots that nothing reads after it


@dataclass
class CpuGraphs:
    """The `Recorder` for a CPU. A graph may read what an earlier one of them has made."""

    _slots: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    _numbers: Iterator[int] = field(default_factory=count)
    _last_use: dict[int, _Step] = field(default_factory=dict)
    _values: dict[int, Tensor] = field(default_factory=dict)

    def warm_up(self, work: Callable[[], object]) -> None:
        """Skip `work`, since a CPU has nothing to set up."""

    def capture(self, work: Callable[[], Sequence[Tensor]]) -> Callable[[], Sequence[Tensor]]:
        """Do `work` once, and return a function that repeats its operations."""
        steps: list[_Step] = []
        with _Tracer(lambda *call: steps.append(self._make_step(*call))):
            results = [each.detach() for each in work()]
        count_slots = [self._slots[each] for each in results]
        for slot in count_slots:  # The results are never freed.
            self._last_use.pop(slot.number).freed.remove(slot.number)

        def replay() -> Sequence[Tensor]:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for operation, args, kwargs, outputs, freed in steps:
                    options = {name: self._resolve(value) for name, value in kwargs.items()}
                    result = operation(*self._resolve(args), **options)
                    self._values.update(zip(outputs, _find_tensors(result), strict=True))
                    for number in freed:
                        del self._values[number]
            return self._resolve(count_slots)

        return replay

    def _make_step(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> _Step:
        used: list[int] = []

        def to_slots(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [to_slots(each) for each in value]
            if isinstance(value, Tensor) and value in self._slots:
                slot = self._slots[value]
                used.append(slot.number)
                return slot
            return value

        options = {name: to_slots(value) for name, value in kwargs.items()}
        step = _Step(operation, to_slots(args), options, [], set())
        input_ids = {id(tensor) for tensor in _find_tensors([args, list(kwargs.values())])}
        for tensor in _find_tensors(result):
            number = next(self._numbers)
            step.outputs.append(number)
            if id(tensor) not in input_ids:  # An in-place operation returns its input.
                self._slots[tensor] = _Slot(number)
        for number in (*used, *step.outputs):
            if number in self._last_use:
                self._last_use[number].freed.remove(number)
            self._last_use[number] = step
            step.freed.add(number)
        return step

    def _resolve(self, value: Any) -> Any:
        """Replace each slot in `value` by the tensor that this replay has put there."""
        if type(value) is list:
            return [self._resolve(each) for each in value]
        return self._values[value.number] if type(value) is _Slot else value


class _Tracer(TorchDispatchMode):
    def __init__(self, on_operation: Callable[..., None]) -> None:
        super().__init__()
        self._on_operation = on_operation

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "profiler":
            self._on_operation(func, args, kwargs or {}, result)
        return result


def _find_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _find_tensors(each)]
    return [value] if isinstance(value, Tensor) else []
