"""Weights and optimizer state by parameter name: listing, checking and loading them."""

import zlib
from collections import defaultdict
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
from asr_core.checkpoint.host_copies import view_on_host
from asr_core.errors import Refused, require_choice

_OTHER_TASK_HINT = " To train its encoder for another task, use checkpoint.finetune_from_model."


class SkippedParams(NamedTuple):
    """The parameters whose optimizer state this rank is not to load."""

    fresh: Collection[str] = ()  # whose weights have not been loaded either
    elsewhere: Collection[str] = ()  # in the shards of other ranks
    frozen: Collection[str] = ()  # for the whole run


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers of `model`, detached, by name.

    A tied weight appears once, under its first name.
    """
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor.detach()))
    return dict(unique.values())


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Return the state that `optimizer` has for `model`, under keys "<parameter>/<entry>"."""
    return {
        f"{name}/{entry}": tensor
        for name, param in model.named_parameters()
        for entry, tensor in optimizer.state.get(param, {}).items()
    }


def checksum(tensors: Iterable[Tensor]) -> int:
    """Return the CRC-32 of the bytes of all `tensors`."""
    total = 0
    for tensor in view_on_host(tensors):
        raw = tensor.flatten().contiguous().view(torch.uint8).numpy()
        total = zlib.crc32(raw.data, total)
    return total


def first_non_finite(tensors: dict[str, Tensor]) -> str | None:
    """Return the name of the first of `tensors` that has a NaN or an infinity, or None."""
    # The extremes show any NaN or infinity, and take no memory to find.
    by_device: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel() > 0:
            by_device[tensor.device][name] = tensor
    faulty = set()
    for alike in by_device.values():  # The host waits once for each device.
        extremes = torch.stack([x for tensor in alike.values() for x in tensor.aminmax()])
        verdicts = extremes.view(-1, 2).isfinite().all(1).tolist()
        faulty |= {name for name, is_finite in zip(alike, verdicts, strict=True) if not is_finite}
    return next((name for name in tensors if name in faulty), None)


def load_weights(
    checkpoint: Checkpoint, model: nn.Module, *, partial: bool = False, skip: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Load a checkpoint's raw weights into a model.

    Args:
        checkpoint: A verified checkpoint.
        model: The model to fill.
        partial: Whether to allow tensors that only one side has, or whose shapes differ.
        skip: Names that are not loaded, and that may differ even without `partial`.

    Returns:
        The names that are left as initialised, and those that only the checkpoint has.
    """
    saved = checkpoint.shapes(MODEL)
    targets = model_tensors(model)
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
        ]
        changes += [f"{name} (removed)" for name in removed]
        hint = _OTHER_TASK_HINT if checkpoint.has(DESCRIPTION) and fresh and removed else ""
        raise Refused(
            f"The model's shape differs from that of {checkpoint}: {format_names(changes)}. Put "
            "the model settings back, or set checkpoint.partial_weights=true to load the tensors "
            f"that fit and start the others fresh.{hint}"
        )
    checkpoint.read_into(MODEL, {name: t for name, t in targets.items() if name not in fresh})
    return fresh, removed


def uses_average(checkpoint: Checkpoint, weights: str | None) -> bool:
    """Return whether decode.weights=`weights` selects the moving average of `checkpoint`.

    A choice that the checkpoint cannot meet is refused. An export may have only the average.
    """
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


def load_for_inference(checkpoint: Checkpoint, model: nn.Module, weights: str | None) -> None:
    """Load `checkpoint` into `model` for inference. `weights` is as decode.weights."""
    is_average = uses_average(checkpoint, weights)
    load_weights(checkpoint, model)
    if is_average and checkpoint.has(EMA):  # Buffers are not averaged, so they stay as loaded.
        checkpoint.read_into(EMA, dict(model.named_parameters()))


def load_optimizer(
    checkpoint: Checkpoint,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    name: str,
    skipped: SkippedParams,
) -> list[str]:
    """Load the state of one of the built-in optimizers, in place.

    Args:
        checkpoint: A verified checkpoint.
        model: The model, whose parameters' names are the keys of the state.
        optimizer: The optimizer, with its state already allocated.
        name: Its optim.name.
        skipped: The parameters whose state this rank does not load.

    Returns:
        A description of each repair that was needed, on this rank or on another.
    """
    names = {checkpoint.config["optim"]["name"], name}
    if "optimizer" in checkpoint.state or not (len(names) == 1 or names == {"adam", "adamw"}):
        raise optimizer_mismatch(checkpoint, f"optim={name}")
    saved = checkpoint.shapes(OPTIMIZER)
    allocated = optimizer_tensors(model, optimizer)
    entries = {key.rpartition("/")[2] for key in allocated}
    wanted = allocated.keys() | {f"{param}/{x}" for param in skipped.elsewhere for x in entries}
    saved_params = {_parameter_name(key) for key in saved} - set(skipped.fresh)
    usable = {key for key in wanted if _parameter_name(key) in saved_params}
    targets = {key: tensor for key, tensor in allocated.items() if key in usable}
    mismatched = [key for key, target in targets.items() if saved.get(key) != target.shape]
    missing_maxima = [key for key in usable if key.endswith("/max_exp_avg_sq") and key not in saved]
    resized_histories = [key for key in mismatched if key.endswith("/grad_norm_history")]
    broken = sorted(set(mismatched) - set(missing_maxima) - set(resized_histories))
    if broken:
        raise Refused(
            f"The optimizer state in {checkpoint} is missing or misshapen for "
            f"{format_names(broken)}. " + DROP_OPTIMIZER
        )
    checkpoint.read_into(OPTIMIZER, {key: targets[key] for key in targets.keys() - set(mismatched)})
    for key in targets.keys() & missing_maxima:
        targets[key].copy_(targets[f"{_parameter_name(key)}/exp_avg_sq"])
    repairs = {
        "max_exp_avg_sq starts from exp_avg_sq for": missing_maxima,
        "the limiter's history starts empty for": resized_histories,
        "state starts fresh for": wanted - usable,
        "state that is no longer needed is dropped for": [
            key for key in saved.keys() - wanted if _parameter_name(key) not in skipped.frozen
        ],
    }
    return [
        f"{repair} {format_names(sorted({_parameter_name(key) for key in keys}))}"
        for repair, keys in repairs.items()
        if keys
    ]


def optimizer_mismatch(checkpoint: Checkpoint, current: str) -> Refused:
    """Return the refusal for a `checkpoint` whose state the optimizer `current` cannot use."""
    custom = checkpoint.state.get("optimizer")
    saved = custom["name"] if custom else f"optim={checkpoint.config['optim']['name']}"
    return Refused(
        f"{checkpoint} holds the state of {saved}, which {current} cannot use. {DROP_OPTIMIZER}"
    )


def format_names(names: Iterable[str], limit: int = 5) -> str:
    """Join up to `limit` of `names` for a message, and count the rest."""
    names = list(names)
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text


def _parameter_name(key: str) -> str:
    return key.rpartition("/")[0]
