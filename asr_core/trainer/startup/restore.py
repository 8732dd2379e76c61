"""Loading from a checkpoint what a start is to keep, and refusing what does not match."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asr_core.checkpoint.config import CheckpointConfig
from asr_core.checkpoint.custom_state import saved_extras
from asr_core.checkpoint.foreign import load_foreign
from asr_core.checkpoint.format import (
    EMA,
    MODEL,
    Checkpoint,
    ImportedCheckpoint,
)
from asr_core.checkpoint.tensors import format_names, load_weights, model_tensors
from asr_core.config import RunConfig, differences, flatten
from asr_core.data import upgrade
from asr_core.errors import Refused
from asr_core.models.base import SpeechModel
from asr_core.optim.optimization import Optimization
from asr_core.trainer.startup.data_change import DataChange
from asr_core.trainer.startup.origin import Origin
from asr_core.trainer.state import Meters, Progress, RunState
from asr_core.trainer.train_state import TrainState

_RESET_PARTS = {
    "reset_optimizer": "optimizer state",
    "reset_lr_scheduler": "schedule",
    "reset_dataloader": "data position",
    "reset_meters": "meters",
}
# How a refusal names each entry of a plan's identity.
_PLAN_KEYS = {
    "seed": "seed",
    "batch_seconds": "train.batch_seconds",
    "speeds": "data.speeds",
    "shares": "the shares of data.weights",
    "parts": "their corpora",
    "crop_seconds": "data.crop_seconds",
}


def describe_feature_change(cfg: RunConfig, checkpoint: Checkpoint) -> str | None:
    """Say how the features of `cfg` differ from those of `checkpoint`, if that matters.

    With checkpoint.partial_weights they may differ.
    """
    changes = differences(checkpoint.config, {"features": asdict(cfg.features)})
    if not changes or cfg.checkpoint.partial_weights:
        return None
    return f"The features differ from those of {checkpoint} ({format_names(changes)})."


def check_compatible(
    cfg: RunConfig, origin: Origin, plan: dict[str, Any], change: DataChange
) -> None:
    """Refuse features or a data order that do not fit the checkpoint, unless a flag allows it.

    Args:
        cfg: The run's settings.
        origin: What the start begins with.
        plan: The identity of this start's data plan.
        change: Corrections of the data, which are no cause for a refusal.
    """
    checkpoint = origin.checkpoint
    if checkpoint is None:
        return
    feature_change = describe_feature_change(cfg, checkpoint)
    if feature_change and not cfg.checkpoint.accept_model_change:
        raise Refused(
            f"{feature_change} Put the settings back, or set "
            "checkpoint.accept_model_change=true to use the weights all the same."
        )
    if not origin.continued or "reset_dataloader" in origin.resets:
        return
    saved = upgrade.read_plan(checkpoint)
    if change.train:
        saved |= {key: plan[key] for key in ("fingerprint", "parts")}
    if saved == plan:
        return
    changes = [
        f"{key}: {saved[name]} -> {plan[name]}"
        for name, key in _PLAN_KEYS.items()
        if saved[name] != plan[name]
    ]
    changed = f"The batch plan has changed since {checkpoint} ({format_names(changes)})"
    if saved["fingerprint"] != plan["fingerprint"]:
        changed = (
            f"The training corpus (its ids, durations or texts) has changed since {checkpoint}"
        )
    remedy = "set checkpoint.reset_dataloader=true to go on from the start of the new data order"
    if cfg.checkpoint.reset_dataloader:
        remedy = (
            "since this run has used its checkpoint.reset_dataloader=true already, reset it "
            f"again by adding checkpoint.restore_file={checkpoint}"
        )
    raise Refused(f"{changed}, so its data position is void. Undo the change, or {remedy}.")


class RestoredWeights(NamedTuple):
    """The outcome of `restore_weights`, which the rest of the restore depends on."""

    fresh: list[str]  # the tensors that are left as initialised
    repairs: list[str]
    events: list[dict[str, Any]]


def restore_weights(
    config: CheckpointConfig,
    origin: Origin,
    model: SpeechModel,
    pieces: list[str],
    build_model: Callable[[int], SpeechModel],
) -> RestoredWeights:
    """Load the weights that a start begins with, if it has any.

    Args:
        config: The `checkpoint` settings.
        origin: What the start begins with.
        model: The freshly initialised model to fill.
        pieces: The vocabulary of this start, which is empty without a tokenizer.
        build_model: Builds the model for a size of vocabulary, to find the tensors that depend on
            it.
    """
    checkpoint = origin.checkpoint
    skip = []
    other_tokens = checkpoint is not None and checkpoint.pieces != pieces
    if pieces and (other_tokens or origin.has_new_vocabulary(config)):
        skip = _vocabulary_tensors(model, build_model, len(pieces))
    if checkpoint is None:
        events = [_load_foreign_weights(origin.foreign, model, skip)] if origin.foreign else []
        return RestoredWeights([], [], events)
    if origin.kind == "finetune":
        unmatched = checkpoint.shapes(MODEL).keys() ^ model_tensors(model)
        skip += [name for name in unmatched if model.is_optional(name)]
    fresh, removed = load_weights(checkpoint, model, partial=config.partial_weights, skip=skip)
    repairs = []
    if fresh:
        repairs.append(f"weights start fresh for {format_names(fresh)}")
    if removed:
        repairs.append(f"weights are dropped for {format_names(removed)}")
    return RestoredWeights(fresh, repairs, [])


def restore_training_state(
    cfg: RunConfig,
    origin: Origin,
    weights: RestoredWeights,
    train_state: TrainState,
    state: RunState,
    change: DataChange,
) -> list[dict[str, Any]]:
    """Load the optimizer, the schedule, the data position and the meters, unless they are reset.

    Args:
        cfg: The run's settings.
        origin: What the start begins with, and its resets.
        weights: The result of `restore_weights`.
        train_state: This rank's objects, which are filled in place.
        state: The run's state, which is filled in place.
        change: How the data differ from the checkpoint's.

    Returns:
        The events that say what was kept, reset and repaired.
    """
    checkpoint = origin.checkpoint
    if checkpoint is None:
        return weights.events
    saved = checkpoint.state
    repairs = list(weights.repairs)
    resets = list(_RESET_PARTS) if origin.kind == "finetune" else origin.resets
    if origin.imported:  # Its data position refers to another toolkit's order.
        resets = [flag for flag in _RESET_PARTS if flag in (*resets, "reset_dataloader")]
    if origin.kind != "finetune":
        state.progress = Progress(**saved["progress"])
        state.dev = saved["dev"] if origin.kind == "resume" and not repairs else None
    if "reset_optimizer" not in resets:
        repairs += train_state.load(checkpoint, weights.fresh)
    if "reset_lr_scheduler" not in resets:
        train_state.optimization.schedule.load_state_dict(saved["schedule"])
    if "reset_dataloader" in resets:
        state.progress.epoch = 0
        state.progress.update = 0
        state.progress.epochs_since_step = state.progress.step
    if "reset_meters" in resets:
        state.meters = Meters(since_step=state.progress.step)
        state.dev = None
    else:
        state.meters = Meters.from_state_dict(saved)
    data_events = change.apply(state)
    if state.best is None or state.best_by != saved["best_by"]:
        state.progress.stalls = 0

    parts = {flag: [part] for flag, part in _RESET_PARTS.items()}
    if train_state.optimization.average and checkpoint.has(EMA):
        parts["reset_optimizer"].append("moving average")
    parts["reset_optimizer"] += [
        x for x in train_state.extra.objects if x in saved_extras(checkpoint)
    ]
    if data_events and change.train:
        parts["reset_dataloader"] = ["epoch"]
    kept = ["weights"]
    for flag, names in parts.items():
        if flag not in resets:
            kept += names
    reset = [part for flag in resets for part in parts[flag]]
    message = (
        f"Going on from {checkpoint} at step {state.progress.step}. "
        f"Kept: {', '.join(kept)}. Reset: {', '.join(reset) or 'nothing'}."
    )
    done = set(cfg.checkpoint.resets) - set(resets)
    if origin.kind != "finetune" and done:
        message += f" Done at an earlier start, and not again: {', '.join(sorted(done))}."
    events = [
        {"event": origin.kind, "message": message, "kept": kept, "reset": reset},
        *data_events,
    ]
    if origin.imported:
        events.append(_compare_imported_settings(cfg, origin.imported, train_state.optimization))
    elif changes := differences(checkpoint.config, asdict(cfg)):
        message = "The config differs from the checkpoint's:\n  " + "\n  ".join(changes)
        events.append({"event": "config_changed", "message": message})
    return events + [{"event": "repair", "message": f"Repaired: {each}."} for each in repairs]


def _load_foreign_weights(path: Path, model: SpeechModel, skip: list[str]) -> dict[str, Any]:
    report = load_foreign(path, model, skip)._asdict()
    message = f"Starting from the tensors of {path}; events.jsonl names all."
    for outcome, names in report.items():
        message += f"\n  {outcome}: {len(names)}"
        if names:
            message += f" ({format_names(names)})"
    return {"event": "finetune", "message": message, **report}


def _vocabulary_tensors(
    model: SpeechModel, build_model: Callable[[int], SpeechModel], size: int
) -> list[str]:
    """Return the names of the tensors whose shape depends on the vocabulary's size.

    They are reinitialised whenever the vocabulary changes, even at equal size.
    """
    with torch.device("meta"):
        larger = model_tensors(build_model(size + 1))
    return [name for name, t in model_tensors(model).items() if t.shape != larger[name].shape]


def _compare_imported_settings(
    cfg: RunConfig, file: ImportedCheckpoint, optimization: Optimization
) -> dict[str, Any]:
    """Return the event that shows the settings in force beside those of an imported file."""
    schedule = optimization.schedule
    rate = schedule.next_rate
    if not rate and schedule.steps not in (0, cfg.train.max_steps):
        raise Refused(
            f"At step {file.step + 1}, where {file} goes on, the schedule's rate is 0. Raise "
            "schedule.decay_steps, or set checkpoint.reset_lr_scheduler=true to warm up again."
        )
    settings = flatten(asdict(cfg))
    pairs = {
        key: (settings[key], imported) for key, imported in file.options.items() if key in settings
    }
    if file.last_rate is not None:
        pairs["the rate now"] = f"{rate * optimization.logged_scale:.3g}", f"{file.last_rate:.3g}"
    lines = [
        f"\n  {key}: {now} ({file.toolkit}: {then})" for key, (now, then) in sorted(pairs.items())
    ]
    message = "The architecture is the file's, and the settings are ours:" + "".join(lines)
    return {"event": "config_changed", "message": message}
