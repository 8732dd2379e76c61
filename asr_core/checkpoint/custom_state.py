"""Saving and loading a recipe's custom optimizer, and its other objects with a `state_dict`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from asr_core.checkpoint.format import DROP_OPTIMIZER, EXTRA, OPTIMIZER, Checkpoint
from asr_core.checkpoint.tensors import SkippedParams, format_names, optimizer_mismatch
from asr_core.errors import Failed, Refused
from asr_core.optim.custom import REST, CustomOptimizer
from asr_core.storage import state_dicts
from asr_core.system.oom import is_out_of_memory


class Stateful(Protocol):
    """An object whose state a checkpoint can hold."""

    def state_dict(self) -> Any:
        """Return tensors, arrays, numbers, strings and None, in dicts, lists and tuples."""

    def load_state_dict(self, state: Any, /) -> object:
        """Restore a `state` that `state_dict` has returned."""


def split_optimizer(optimizer: CustomOptimizer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Split the state of `optimizer` into a description for JSON and named tensors.

    Tensors that belong to no parameter are left to the first shard.
    """
    outline, tensors = state_dicts.split(optimizer.state_dict(), f"The state of {optimizer.name}")
    group = optimizer.shard.group
    if group and not group.is_main:
        tensors = {key: x for key, x in tensors.items() if not key.startswith(REST)}
    return {"name": optimizer.name, "layout": optimizer.layout, "outline": outline}, tensors


def merge_descriptions(shards: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    """Merge the descriptions that `split_optimizer` has given for each of the ranks' `shards`."""
    descriptions = [each for each in shards if each]
    if not descriptions:
        return None
    outlines = [dict(each["outline"]["dict"]) for each in descriptions]
    if any(repr(each[REST]) != repr(outlines[0][REST]) for each in outlines):
        raise Failed(
            f"{descriptions[0]['name']} keeps figures for whole groups, and they differ between "
            "its shards. Set distributed.shard_optimizer=false."
        )
    layout: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for description, outline in zip(descriptions, outlines, strict=True):
        layout |= description["layout"]
        merged |= outline
    items = [list(item) for item in merged.items()]
    return descriptions[0] | {"layout": layout, "outline": {"dict": items}}


def load_custom_optimizer(
    checkpoint: Checkpoint, optimizer: CustomOptimizer, skipped: SkippedParams
) -> list[str]:
    """Load this rank's state of `optimizer` from `checkpoint`, but for `skipped` parameters.

    Returns a description of each repair that was needed, on this rank or on another.
    """
    if "averaged" in checkpoint.state:
        return ["the optimizer's state starts fresh, as an average has none"]
    saved = checkpoint.state.get("optimizer", {})
    if saved.get("name") != optimizer.name:
        raise optimizer_mismatch(checkpoint, optimizer.name)
    saved_layout = saved["layout"]
    layout = optimizer.layout
    usable = saved_layout.keys() - set(skipped.fresh)
    for name in layout.keys() & usable:
        if layout[name] != saved_layout[name]:
            raise Refused(
                f"With its options of today, {optimizer.name} keeps {layout[name]} for {name}, but "
                f"{checkpoint} has {saved_layout[name]}. Put the options back. Or: {DROP_OPTIMIZER}"
            )

    def read() -> dict[str, Any]:
        names = {REST, *layout.keys() & usable}
        outline = {"dict": [item for item in saved["outline"]["dict"] if item[0] in names]}
        stored = checkpoint.read_each(OPTIMIZER, set(state_dicts.tensor_names(outline)))
        tensors = {key: tensor.to(optimizer.device_for(key)) for key, tensor in stored}
        return state_dicts.join(outline, tensors.__getitem__)

    with _refusing_failures(checkpoint, optimizer.name):
        optimizer.load_state_dict(read)
    wanted = {*layout, *skipped.elsewhere} if layout else set()
    repairs = {
        "state starts fresh for": wanted - usable,
        "state that is no longer needed is dropped for": saved_layout.keys()
        - {*wanted, *skipped.frozen},
    }
    return [f"{repair} {format_names(sorted(names))}" for repair, names in repairs.items() if names]


def split_extras(extras: Mapping[str, Stateful]) -> tuple[Any, dict[str, Tensor]]:
    """Split the state of the objects `extras` into an outline for JSON and named tensors."""
    return state_dicts.split(
        {name: x.state_dict() for name, x in extras.items()}, "The recipe's state"
    )


def saved_extras(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the outline of each object's state in `checkpoint`, by the object's name."""
    return dict(checkpoint.state["extra"]["dict"]) if checkpoint.has(EXTRA) else {}


def load_extras(
    checkpoint: Checkpoint, extras: Mapping[str, Stateful], device: torch.device
) -> list[str]:
    """Load the objects `extras` from `checkpoint`, and describe each repair that was needed.

    Tensors are read into the existing ones where they fit, so that none is held twice. New ones go
    to `device`.
    """
    saved = saved_extras(checkpoint)
    _, current = split_extras(extras)
    tensors: dict[str, Tensor] = {}

    def load_tensor(key: str) -> Tensor:
        if key not in tensors:
            stored = checkpoint.read(EXTRA, key)
            target = current.get(key)
            if target is None:
                tensors[key] = stored.to(device)
            elif _fits(stored, target):
                tensors[key] = target.copy_(stored)
            else:
                tensors[key] = stored.to(target.device)
        return tensors[key]

    for name in extras.keys() & saved.keys():
        with _refusing_failures(checkpoint, name):
            extras[name].load_state_dict(state_dicts.join(saved[name], load_tensor))
    new = [f"the state of {name} starts fresh" for name in extras if name not in saved]
    return new + [f"the state of {name} is dropped" for name in saved if name not in extras]


def _fits(stored: Tensor, target: Tensor) -> bool:
    return target.shape == stored.shape and target.dtype == stored.dtype and target.is_contiguous()


@contextmanager
def _refusing_failures(checkpoint: Checkpoint, name: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise Refused(
            f"The state of {name} in {checkpoint} does not load ({cause}). {DROP_OPTIMIZER}"
        ) from error
