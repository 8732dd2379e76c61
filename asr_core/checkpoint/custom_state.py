"""The state of what a recipe brings: its optimizer, and other objects with a `state_dict`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from asr_core.checkpoint.format import DROP_OPTIMIZER, EXTRA, OPTIMIZER, Checkpoint
from asr_core.checkpoint.tensors import SkippedParams, listed, other_optimizer
from asr_core.errors import Failed, Refused
from asr_core.optim.custom import REST, CustomOptimizer
from asr_core.storage import state_dicts
from asr_core.system.oom import is_out_of_memory


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def split_optimizer(optimizer: CustomOptimizer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Tensors that belong to no parameter are left to the first shard."""
    outline, tensors = state_dicts.split(optimizer.state_dict(), f"The state of {optimizer.name}")
    if (group := optimizer.shard.group) and not group.is_main:
        tensors = {key: x for key, x in tensors.items() if not key.startswith(REST)}
    return {"name": optimizer.name, "layout": optimizer.layout, "outline": outline}, tensors


def joined(shards: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    """One description from each rank's, as `split_optimizer` gives them."""
    if not (described := list(filter(None, shards))):
        return None
    outlines = [dict(each["outline"]["dict"]) for each in described]
    if any(repr(each[REST]) != repr(outlines[0][REST]) for each in outlines):
        raise Failed(
            f"{described[0]['name']} keeps figures for whole groups, and they differ between its "
            "shards. Set distributed.shard_optimizer=false."
        )
    layout = {name: x for each in described for name, x in each["layout"].items()}
    items = {name: x for each in outlines for name, x in each.items()}.items()
    return described[0] | {"layout": layout, "outline": {"dict": list(map(list, items))}}


def load_own_optimizer(
    checkpoint: Checkpoint, optimizer: CustomOptimizer, apart: SkippedParams
) -> list[str]:
    """Load this rank's state; return the repairs, also those on other ranks."""
    if "averaged" in checkpoint.state:
        return ["the optimizer's state starts fresh, as an average has none"]
    if (saved := checkpoint.state.get("optimizer", {})).get("name") != optimizer.name:
        raise other_optimizer(checkpoint, optimizer.name)
    theirs, ours = saved["layout"], optimizer.layout
    usable = theirs.keys() - set(apart.fresh)
    for name in ours.keys() & usable:
        if ours[name] != theirs[name]:
            raise Refused(
                f"With its options of today, {optimizer.name} keeps {ours[name]} for {name}, but "
                f"{checkpoint} has {theirs[name]}. Put the options back. Or: {DROP_OPTIMIZER}"
            )

    def read() -> dict[str, Any]:
        names = {REST, *ours.keys() & usable}
        outline = {"dict": [item for item in saved["outline"]["dict"] if item[0] in names]}
        each = checkpoint.read_each(OPTIMIZER, set(state_dicts.names_in(outline)))
        tensors = {key: tensor.to(optimizer.device_for(key)) for key, tensor in each}
        return state_dicts.join(outline, tensors.__getitem__)

    with _refusing(checkpoint, optimizer.name):
        optimizer.load_state_dict(read)
    wanted = {*ours, *apart.elsewhere} if ours else set()
    repairs = {
        "state starts fresh for": wanted - usable,
        "state that is no longer needed is dropped for": theirs.keys() - {*wanted, *apart.frozen},
    }
    return [f"{repair} {listed(sorted(names))}" for repair, names in repairs.items() if names]


def split_extras(extras: Mapping[str, Stateful]) -> tuple[Any, dict[str, Tensor]]:
    return state_dicts.split(
        {name: x.state_dict() for name, x in extras.items()}, "The recipe's state"
    )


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
            extras[name].load_state_dict(state_dicts.join(saved[name], tensor))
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
