"""Weights and optimizer state by parameter name: listing, checking and loading them."""

import zlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr_core.checkpoint.format import (
    DESCRIPTION,
    DROP_OPTIMIZER,
    EMA,
    MODEL,
    OPTIMIZER,
    Checkpoint,
)
from asr_core.errors import Refused, require_choice

_OTHER_TASK = " To train its encoder for another task, use checkpoint.finetune_from_model."


class SkippedParams(NamedTuple):
    """The parameters whose optimizer state this rank is not to load."""

    fresh: Collection[str] = ()
    elsewhere: Collection[str] = ()  # in the shards of other ranks
    frozen: Collection[str] = ()  # for the whole run


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied weight appears once, under its first name."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor.detach()))
    return dict(unique.values())


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {
        f"{name}/{entry}": tensor
        for name, param in model.named_parameters()
        for entry, tensor in optimizer.state.get(param, {}).items()
    }


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        raw = tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        total = zlib.crc32(raw.data, total)
    return total


def first_non_finite(tensors: dict[str, Tensor]) -> str | None:
    # The extremes show any NaN or infinity, and take no memory to find.
    floats = {name: t for name, t in tensors.items() if t.is_floating_point() and t.numel()}
    finite = (torch.stack(tensor.aminmax()).isfinite().all() for tensor in floats.values())
    return next((name for name, ok in zip(floats, finite, strict=True) if not ok), None)


def load_weights(
    checkpoint: Checkpoint, model: nn.Module, *, partial: bool = False, skip: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Load the model; return the names left fresh, and those that only the checkpoint has.

    Names in `skip` are not loaded. Unless `partial`, any other such name is refused.
    """
    saved, targets = checkpoint.shapes(MODEL), model_tensors(model)
    fresh = [name for name, t in targets.items() if saved.get(name) != t.shape or name in skip]
    removed = [name for name in saved if name not in targets]
    if len(fresh) == len(targets):
        raise Refused(
            f"The model's shape has changed, and not one tensor of {checkpoint} fits it. Put the "
            "model settings back, or train from scratch in another exp_dir."
        )
    if {*fresh, *removed} - set(skip) and not partial:
        changes = [
            f"{name} (saved {saved.get(name)}, now {tuple(targets[name].shape)})" for name in fresh
        ] + [f"{name} (removed)" for name in removed]
        raise Refused(
            f"The model's shape differs from that of {checkpoint}: {listed(changes)}. Put the "
            "model settings back, or set checkpoint.partial_weights=true to load the tensors that "
            "fit and start the others fresh."
            + (_OTHER_TASK if checkpoint.has(DESCRIPTION) and fresh and removed else "")
        )
    checkpoint.read_into(MODEL, {name: t for name, t in targets.items() if name not in fresh})
    return fresh, removed


def uses_average(checkpoint: Checkpoint, weights: str | None) -> bool:
    """Whether decode.weights=`weights` gives a moving average. An export may have nothing else."""
    if weights is not None:
        require_choice("decode.weights", weights, ("ema", "raw"))
    has_average = "ema_updates" in checkpoint.state
    if weights == "ema" and not has_average:
        raise Refused(
            f"{checkpoint} has no moving average: it was trained without train.ema_decay, or "
            "exported with its raw weights."
        )
    if weights == "raw" and has_average and not checkpoint.has(EMA):
        raise Refused(
            f"{checkpoint} is an export of a run with a moving average, and has only one set of "
            "weights. Leave --weights or decode.weights out, or export the run with --weights raw."
        )
    return weights != "raw" and has_average


def load_for_use(checkpoint: Checkpoint, model: nn.Module, weights: str | None) -> None:
    is_average = uses_average(checkpoint, weights)
    load_weights(checkpoint, model)
    if is_average and checkpoint.has(EMA):  # buffers are not averaged
        checkpoint.read_into(EMA, dict(model.named_parameters()))


def load_optimizer(
    checkpoint: Checkpoint,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    name: str,
    apart: SkippedParams,
) -> list[str]:
    """Fill the optimizer's allocated state; return the repairs, also those on other ranks."""
    is_madam = checkpoint.config["optim"]["name"] == "madam"
    if "optimizer" in checkpoint.state or is_madam != (name == "madam"):
        raise other_optimizer(checkpoint, f"optim={name}")
    saved, everything = checkpoint.shapes(OPTIMIZER), optimizer_tensors(model, optimizer)
    entries = {key.rpartition("/")[2] for key in everything}
    wanted = everything.keys() | {f"{name}/{x}" for name in apart.elsewhere for x in entries}
    stateful = {_parameter(key) for key in saved} - set(apart.fresh)
    usable = {key for key in wanted if _parameter(key) in stateful}
    targets = {key: tensor for key, tensor in everything.items() if key in usable}
    unfit = [key for key, target in targets.items() if saved.get(key) != target.shape]
    maxima = [key for key in usable if key.endswith("/max_exp_avg_sq") and key not in saved]
    histories = [key for key in unfit if key.endswith("/grad_norm_history")]
    if broken := sorted(set(unfit) - set(maxima) - set(histories)):
        raise Refused(
            f"The optimizer state in {checkpoint} is missing or misshapen for {listed(broken)}. "
            + DROP_OPTIMIZER
        )
    checkpoint.read_into(OPTIMIZER, {key: targets[key] for key in targets.keys() - set(unfit)})
    for key in targets.keys() & maxima:
        targets[key].copy_(targets[f"{_parameter(key)}/exp_avg_sq"])
    repairs = {
        "max_exp_avg_sq starts from exp_avg_sq for": maxima,
        "the limiter's history starts empty for": histories,
        "state starts fresh for": wanted - usable,
        "state that is no longer needed is dropped for": [
            key for key in saved.keys() - wanted if _parameter(key) not in apart.frozen
        ],
    }
    return [
        f"{repair} {listed(sorted(set(map(_parameter, keys))))}"
        for repair, keys in repairs.items()
        if keys
    ]


def other_optimizer(checkpoint: Checkpoint, ours: str) -> Refused:
    own = checkpoint.state.get("optimizer")
    theirs = own["name"] if own else f"optim={checkpoint.config['optim']['name']}"
    return Refused(
        f"{checkpoint} holds the state of {theirs}, which {ours} cannot use. {DROP_OPTIMIZER}"
    )


def listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _parameter(key: str) -> str:
    return key.rpartition("/")[0]
