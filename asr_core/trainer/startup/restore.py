"""Taking from a checkpoint what this start is to keep, and refusing what does not match."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asr_core.checkpoint.config import CheckpointConfig
from asr_core.checkpoint.custom_state import saved_extras
from asr_core.checkpoint.foreign import load_foreign
from asr_core.checkpoint.format import CODEC, DESCRIPTION, EMA, MODEL, Checkpoint
from asr_core.checkpoint.tensors import listed, load_weights, model_tensors
from asr_core.config import RunConfig, differences
from asr_core.data import upgrade
from asr_core.data.prepare.preparation import TrainingData, warn_of_characters
from asr_core.errors import Refused
from asr_core.models.base import SpeechModel
from asr_core.models.saved import load_tokenizer
from asr_core.tokenizer import Tokenizer
from asr_core.trainer.startup.data_change import DataChange
from asr_core.trainer.startup.imported import compare_options
from asr_core.trainer.startup.origin import Origin
from asr_core.trainer.state import Meters, Progress, RunState
from asr_core.trainer.train_state import TrainState

_PARTS = {
    "reset_optimizer": "optimizer state",
    "reset_lr_scheduler": "schedule",
    "reset_dataloader": "data position",
    "reset_meters": "meters",
}
_PLAN_KEYS = {"seed": "seed", "batch_seconds": "train.batch_seconds", "speeds": "data.speeds"}
_PLAN_KEYS |= {"shares": "the shares of data.weights", "parts": "their corpora"}
_PLAN_KEYS |= {"crop_seconds": "data.crop_seconds"}


def choose_tokenizer(
    cfg: RunConfig, origin: Origin, data: TrainingData, own: Callable[[], Tokenizer | None]
) -> Tokenizer | None:
    """Weights keep their tokenizer, even on another corpus, unless its settings have changed."""
    if (checkpoint := origin.checkpoint) is None or not checkpoint.pieces:
        # Such a model has the architecture that it was saved with, and no head to keep.
        is_described = checkpoint is not None and checkpoint.has(DESCRIPTION)
        tokenizer = data.tokenizer if is_described else own() or data.tokenizer
    elif data.tokenizer is None:
        tokenizer = own() and load_tokenizer(checkpoint, own)
    elif wants_new_vocabulary(cfg.checkpoint, origin):
        tokenizer = data.tokenizer
    elif checkpoint.has(CODEC):  # The `tokenizer` settings play no part in it.
        tokenizer = load_tokenizer(checkpoint, own)
    else:
        tokenizer = checkpoint.tokenizer
        settings = {"tokenizer": asdict(cfg.tokenizer)}
        if not checkpoint.has(DESCRIPTION):  # else the case follows the vocabulary
            settings["text"] = {"case": cfg.text.case}
        changes = differences(checkpoint.config, settings)
        if changes and tokenizer.pieces != data.tokenizer.pieces:
            if not cfg.checkpoint.partial_weights:
                flag = "new_vocabulary" if origin.kind == "finetune" else "partial_weights"
                raise Refused(
                    f"The tokenizer differs from that of {checkpoint} ({listed(changes)}). Put the "
                    f"settings back, or set checkpoint.{flag}=true to start the layers that "
                    "depend on the vocabulary fresh."
                )
            tokenizer = data.tokenizer
    if tokenizer and (data.tokenizer is None or tokenizer.pieces != data.tokenizer.pieces):
        warn_of_characters("train", data.train, tokenizer)
    return tokenizer


def describe_feature_change(cfg: RunConfig, checkpoint: Checkpoint) -> str | None:
    """Say how the features differ from the checkpoint's. With partial_weights they may."""
    changes = differences(checkpoint.config, {"features": asdict(cfg.features)})
    if not changes or cfg.checkpoint.partial_weights:
        return None
    return f"The features differ from those of {checkpoint} ({listed(changes)})."


def check_compatible(
    cfg: RunConfig, origin: Origin, plan: dict[str, Any], change: DataChange
) -> None:
    if (checkpoint := origin.checkpoint) is None:
        return
    feature_change = describe_feature_change(cfg, checkpoint)
    if feature_change and not cfg.checkpoint.accept_model_change:
        raise Refused(
            f"{feature_change} Put the settings back, or set "
            "checkpoint.accept_model_change=true to use the weights all the same."
        )
    if not origin.goes_on or "reset_dataloader" in origin.resets:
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
    changed = f"The batch plan has changed since {checkpoint} ({listed(changes)})"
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


class Weights(NamedTuple):
    """What became of the weights that a start was to take."""

    fresh: list[str]
    repairs: list[str]
    events: list[dict[str, Any]]


def restore_weights(
    config: CheckpointConfig,
    origin: Origin,
    model: SpeechModel,
    pieces: list[str],
    build_model: Callable[[int], SpeechModel],
) -> Weights:
    checkpoint, skip = origin.checkpoint, []
    other_tokens = checkpoint is not None and checkpoint.pieces != pieces
    if pieces and (other_tokens or wants_new_vocabulary(config, origin)):
        skip = _vocabulary_tensors(model, build_model, len(pieces))
    if checkpoint is None:
        events = [_take_foreign(origin.foreign, model, skip)] if origin.foreign else []
        return Weights([], [], events)
    if origin.kind == "finetune":
        skip += filter(model.is_optional, checkpoint.shapes(MODEL).keys() ^ model_tensors(model))
    fresh, removed = load_weights(checkpoint, model, partial=config.partial_weights, skip=skip)
    changes = {"start fresh": fresh, "are dropped": removed}
    return Weights(fresh, [f"weights {k} for {listed(x)}" for k, x in changes.items() if x], [])


def restore_the_rest(
    cfg: RunConfig,
    origin: Origin,
    weights: Weights,
    trained: TrainState,
    state: RunState,
    change: DataChange,
) -> list[dict[str, Any]]:
    """Load into what this rank already holds; return the events that say what was done."""
    if (checkpoint := origin.checkpoint) is None:
        return weights.events
    saved, repairs = checkpoint.state, list(weights.repairs)
    resets = list(_PARTS) if origin.kind == "finetune" else origin.resets
    if origin.imported:  # its data position is in an order of fairseq's
        resets = [flag for flag in _PARTS if flag in (*resets, "reset_dataloader")]
    if origin.kind != "finetune":
        state.progress = Progress(**saved["progress"])
        state.dev = saved["dev"] if origin.kind == "resume" and not repairs else None
    if "reset_optimizer" not in resets:
        repairs += trained.load(checkpoint, weights.fresh)
    if "reset_lr_scheduler" not in resets:
        trained.optimization.schedule.load_state_dict(saved["schedule"])
    if "reset_dataloader" in resets:
        state.progress.epoch = state.progress.update = 0
    if "reset_meters" in resets:
        state.meters, state.dev = Meters(since_step=state.progress.step), None
    else:
        state.meters = Meters.of(saved)
    changed = change.apply(state)

    parts = {flag: [part] for flag, part in _PARTS.items()}
    if trained.optimization.average and checkpoint.has(EMA):
        parts["reset_optimizer"].append("moving average")
    parts["reset_optimizer"] += [x for x in trained.extra.objects if x in saved_extras(checkpoint)]
    if changed and change.train:
        parts["reset_dataloader"] = ["epoch"]
    kept = ["weights", *(part for flag in parts if flag not in resets for part in parts[flag])]
    reset = [part for flag in resets for part in parts[flag]]
    message = (
        f"Going on from {checkpoint} at step {state.progress.step}. "
        f"Kept: {', '.join(kept)}. Reset: {', '.join(reset) or 'nothing'}."
    )
    if origin.kind != "finetune" and (done := set(cfg.checkpoint.resets) - set(resets)):
        message += f" Done at an earlier start, and not again: {', '.join(sorted(done))}."
    events = [{"event": origin.kind, "message": message, "kept": kept, "reset": reset}, *changed]
    if origin.imported:
        events.append(compare_options(cfg, origin.imported, trained.optimization))
    elif changes := differences(checkpoint.config, asdict(cfg)):
        message = "The config differs from the checkpoint's:\n  " + "\n  ".join(changes)
        events.append({"event": "config_changed", "message": message})
    return events + [{"event": "repair", "message": f"Repaired: {each}."} for each in repairs]


def wants_new_vocabulary(config: CheckpointConfig, origin: Origin) -> bool:
    return config.new_vocabulary and origin.kind == "finetune"


def _take_foreign(path: Path, model: SpeechModel, skip: list[str]) -> dict[str, Any]:
    report = load_foreign(path, model, skip)._asdict()
    message = f"Starting from the tensors of {path}; events.jsonl names all."
    for how, names in report.items():
        message += f"\n  {how}: {len(names)} ({listed(names)})" if names else f"\n  {how}: 0"
    return {"event": "finetune", "message": message, **report}


def _vocabulary_tensors(
    model: SpeechModel, build_model: Callable[[int], SpeechModel], size: int
) -> list[str]:
    """Those whose shape follows the vocabulary's size. A new one of the same size voids them."""
    with torch.device("meta"):
        larger = model_tensors(build_model(size + 1))
    return [name for name, t in model_tensors(model).items() if t.shape != larger[name].shape]
