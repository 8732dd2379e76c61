"""`asr inspect`: the contents, health and history of a checkpoint or a run."""

import math
from collections import deque
from itertools import chain
from pathlib import Path

from asr_core.checkpoint import other_folders
from asr_core.checkpoint.format import (
    CHECKSUMS,
    MODEL,
    OPTIMIZER,
    STATE,
    Checkpoint,
    ImportedCheckpoint,
)
from asr_core.checkpoint.ranking import Ranking
from asr_core.checkpoint.store import Store
from asr_core.errors import Refused
from asr_core.models.loading import open_imported
from asr_core.records import status
from asr_core.records.journal import EVENTS, METRICS, describe_incidents, read_records

_RECENT_EVENTS = 15


def inspect_path(path: Path) -> None:
    """Print what is at `path`. Finding damage is a refusal, so that scripts can test for it."""
    is_checkpoint = any((path / name).exists() for name in (CHECKSUMS, STATE, OPTIMIZER))
    if is_checkpoint and not other_folders.transformers_folder(path):
        _show_checkpoint(Checkpoint(path))
    elif any((path / name).exists() for name in ("checkpoints", "status.json", METRICS)):
        _show_run(path)
    elif imported := open_imported(path, of_any_model=True):
        _show_imported(imported)
    else:
        raise Refused(
            f"{path} is neither a run nor a checkpoint. {other_folders.describe(path)} Give an "
            "exp_dir, or a folder such as EXP_DIR/checkpoints/step-00000120."
        )


def _show_checkpoint(checkpoint: Checkpoint) -> None:
    problem = checkpoint.find_damage()
    if problem:
        raise Refused(f"{checkpoint} is damaged: {problem}. A resume passes over it.")
    state = checkpoint.state
    config = checkpoint.config
    progress = state["progress"]
    meters = state["meters"]
    source = state["requests"]["source"]
    shapes = checkpoint.shapes(MODEL)
    num_tokens = len(checkpoint.pieces)
    paths = sorted(checkpoint.folder.iterdir())
    sizes = (f"{path.name} {path.stat().st_size / 1e6:.2f}" for path in paths)
    optimizer = state.get("optimizer", config["optim"])["name"]
    rows = {
        "checkpoint": checkpoint,
        "health": "whole: every checksum matches",
        "format": f"version {state['format_version']}, written by asr-core {state['written_by']}",
        "recipe": config.get("recipe", "an edited copy"),
        "step": f"{progress['step']}, after {progress['update']} updates of epoch "
        f"{progress['epoch']}; ranks: {len(state['memory'])}",
        "model": f"{sum(map(math.prod, shapes.values())):,} values in {len(shapes)} tensors",
        "tokenizer": f"{config['tokenizer']['kind']}, {num_tokens} tokens"
        if num_tokens
        else "none",
        "optimizer": f"{optimizer}: {_list_optimizer_entries(checkpoint)}",
        "schedule": f"{config['schedule']['name']}, at its step {state['schedule']['steps']}",
        "plan": ", ".join(f"{key} {str(value)[:16]}" for key, value in state["plan"].items()),
        "trained on": f"{meters['audio_seconds'] / 3600:.2f} h of audio in "
        f"{meters['wall_seconds'] / 60:.1f} min, since step {meters['since_step']}",
        f"dev {Ranking.from_state(state).label}": _describe_dev_score(checkpoint),
        "origin": f"{source['kind']} from {source['path']}" if source else "from scratch",
        "resets done": ", ".join(state["requests"]["resets"]) or "none",
        "files (MB)": ", ".join(sizes),
    }
    if state["model_since_step"]:
        rows["changed"] = f"at step {state['model_since_step']}, by checkpoint.accept_model_change"
    if "extra" in state:
        rows["own state"] = ", ".join(name for name, _ in state["extra"]["dict"])
    if state.get("averaged"):
        rows["optimizer"] = "none: an average has weights alone"
        rows["origin"] = rows["resets done"] = "not recorded in an average or an export"
        rows["average of"] = "steps " + ", ".join(str(each["step"]) for each in state["averaged"])
    for name, value in rows.items():
        print(f"{name:<12} {value}")


def _show_imported(file: ImportedCheckpoint) -> None:
    print(f"checkpoint   {file}, from {file.toolkit}")
    print(f"step         {file.step}")
    print(f"model        {file.describe_model()}")
    tokenizer = f"{len(file.pieces)} tokens" if file.pieces else "none"
    print(f"tokenizer    {tokenizer}")
    print(f"optimizer    {_list_optimizer_entries(file) or 'no state'}")
    print("\nIts settings, under our keys:")
    for key, value in sorted(file.options.items()):
        print(f"  {key}={value}")


def _list_optimizer_entries(checkpoint: Checkpoint) -> str:
    return ", ".join(sorted({key.rpartition("/")[2] for key in checkpoint.shapes(OPTIMIZER)}))


def _show_run(exp_dir: Path) -> None:
    store = Store(exp_dir)
    outcome = status.describe(exp_dir)
    message = status.read_status(exp_dir).get("message")
    state = outcome
    if outcome == "killed":
        state += ": the same command resumes it"
    elif outcome != status.RUNNING:
        state += f": {message or 'no status'}"
    print(f"run          {exp_dir}\nstatus       {state}")
    _show_progress(exp_dir, outcome)

    best = store.settings_for("best", None)
    damaged = []
    print("\nCheckpoints:" if store.steps() else "\nCheckpoints: none")
    for step in reversed(store.steps()):
        checkpoint = Checkpoint(store.path(step))
        problem = checkpoint.find_damage()
        if problem:
            damaged.append(checkpoint.folder.name)
            health = f"DAMAGED: {problem}"
        else:
            label = Ranking.from_state(checkpoint.state).label
            health = f"whole, dev {label} {_describe_dev_score(checkpoint)}"
            if best and best.step == step:
                health += " (best)"
        print(f"  {checkpoint.folder.name}  {health}")
    for path in sorted(store.folder.glob("*.damaged*")):
        print(f"  {path.name}  found damaged earlier, and kept")

    print(f"\n{describe_incidents(exp_dir)}\n\nLatest events:")
    for event in deque(read_records(exp_dir / EVENTS), maxlen=_RECENT_EVENTS):
        message = " ".join(event.get("message", "").split())
        print(f"  step {event['step']:<7} {event['event']:<15} {message}")
    if damaged:
        raise Refused(f"Damaged: {', '.join(damaged)}. A resume takes the newest that is whole.")


def _show_progress(exp_dir: Path, outcome: str) -> None:
    """Print how far a run has come, and how long it has yet to train. `outcome` is its status."""
    records = read_records(exp_dir / METRICS)
    first = next(records, None)
    if first is None:
        return
    last = deque(chain([first], records), maxlen=1).pop()
    step = last["step"]
    last_step = last.get("last_step")
    position = step if last_step is None else f"{step} of {last_step}"
    print(f"last update  step {position}, epoch {last['epoch']}, loss {last['loss']:.4f}")
    if outcome == "finished" or last_step is None or last_step == step:
        return
    seconds = last["remaining_seconds"]
    if outcome == status.RUNNING:
        print(f"time left    about {_format_duration(seconds)}")
        return
    # A resume makes the updates after the newest checkpoint again.
    saved_step = max(Store(exp_dir).steps(), default=first["step"] - 1)
    seconds *= (last_step - saved_step) / (last_step - step)
    print(f"time left    about {_format_duration(seconds)}, once it resumes from step {saved_step}")


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    if minutes < 60:
        return f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60} min"


def _describe_dev_score(checkpoint: Checkpoint) -> str:
    ranking = Ranking.from_state(checkpoint.state)
    sets = "+".join(checkpoint.config["data"].get("dev", ())) or "dev"
    value = (checkpoint.state["dev"] or {}).get(ranking.by)
    return (
        "not measured at this step" if value is None else f"{ranking.format_score(value)} on {sets}"
    )
