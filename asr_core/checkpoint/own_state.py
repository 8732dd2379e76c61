"""The state of what a recipe brings: its optimizer, and other objects with a `state_dict`."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from asr_core import trees
from asr_core.checkpoint.tensors import DROP_OPTIMIZER, listed, other_optimizer
from asr_core.errors import Refused
from asr_core.oom import is_out_of_memory
from asr_core.optim.own import REST, OwnOptimizer
from asr_core.stored.format import EXTRA, OPTIMIZER, Checkpoint


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def split_optimizer(optimizer: OwnOptimizer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    outline, tensors = trees.split(optimizer.state_dict(), f"The state of {optimizer.name}")
    return {"name": optimizer.name, "layout": optimizer.layout, "outline": outline}, tensors


def load_own_optimizer(
    checkpoint: Checkpoint, optimizer: OwnOptimizer, fresh: Collection[str]
) -> list[str]:
    """Load its state, but for `fresh` parameters; return the repairs."""
    if "averaged" in checkpoint.state:
        return ["the optimizer's state starts fresh, as an average has none"]
    if (saved := checkpoint.state.get("optimizer", {})).get("name") != optimizer.name:
        raise other_optimizer(checkpoint, optimizer.name)
    theirs, ours = saved["layout"], optimizer.layout
    for name in ours.keys() & theirs.keys() - set(fresh):
        if ours[name] != theirs[name]:
            raise Refused(
                f"With its options of today, {optimizer.name} keeps {ours[name]} for {name}, but "
                f"{checkpoint} has {theirs[name]}. Put the options back. Or: {DROP_OPTIMIZER}"
            )
    usable = ours.keys() & theirs.keys() - set(fresh)

    def read() -> dict[str, Any]:
        each = checkpoint.read_each(OPTIMIZER, checkpoint.shapes(OPTIMIZER))
        tensors = {key: tensor.to(optimizer.device_for(key)) for key, tensor in each}
        state = trees.join(saved["outline"], tensors.__getitem__)
        return {name: x for name, x in state.items() if name in usable or name == REST}

    with _refusing(checkpoint, optimizer.name):
        optimizer.load_state_dict(read)
    repairs = {
        "state starts fresh for": ours.keys() - usable,
        "state that is no longer needed is dropped for": theirs.keys() - ours.keys(),
    }
    return [f"{repair} {listed(sorted(names))}" for repair, names in repairs.items() if names]


def split_extras(extras: Mapping[str, Stateful]) -> tuple[Any, dict[str, Tensor]]:
    return trees.split({name: x.state_dict() for name, x in extras.items()}, "The recipe's state")


def saved_extras(checkpoint: Checkpoint) -> dict[str, Any]:
    """The state of each object by its name, without the tensors."""
    return dict(checkpoint.state["extra"]["dict"]) if checkpoint.has(EXTRA) else {}


def load_extras(
    checkpoint: Checkpoint, extras: Mapping[str, Stateful], device: torch.device
) -> list[str]:
    """Returns the repairs. Tensors are read into those that are there, so none is held twice."""
    saved = saved_extras(checkpoint)
    current, tensors = split_extras(extras)[1], dict[str, Tensor]()

    def tensor(key: str) -> Tensor:
        if key not in tensors:
            read, here = checkpoint.read(EXTRA, key), current.get(key)
            if here is None:
                tensors[key] = read.to(device)
            elif (here.shape, here.dtype) == (read.shape, read.dtype) and here.is_contiguous():
                tensors[key] = here.copy_(read)
            else:
                tensors[key] = read.to(here.device)
        return tensors[key]

    for name in extras.keys() & saved.keys():
        with _refusing(checkpoint, name):
            extras[name].load_state_dict(trees.join(saved[name], tensor))
    new = [f"the state of {name} starts fresh" for name in extras if name not in saved]
    return new + [f"the state of {name} is dropped" for name in saved if name not in extras]


@contextmanager
def _refusing(checkpoint: Checkpoint, name: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise Refused(
            f"The state of {name} in {checkpoint} does not load ({cause}). {DROP_OPTIMIZER}"
        ) from error
