"""Checkpoint averaging. The result is a checkpoint without optimizer state."""

import os
from pathlib import Path
from typing import Any

import torch

from asr_core.checkpoint.format import CHECKSUMS, EMA, MODEL, Checkpoint, Contents, write_checkpoint
from asr_core.checkpoint.publishing import public_attachments, public_state
from asr_core.checkpoint.ranking import Ranking
from asr_core.checkpoint.store import Store
from asr_core.errors import Refused
from asr_core.storage import files


def select(
    exp_dir: Path, by: str, count: int, best_by: str | None = None
) -> tuple[list[Checkpoint], dict[Path, str]]:
    """Choose the checkpoints of a run that are to be averaged.

    Those from before an accepted change of the model are of another model, and are left out.

    Args:
        exp_dir: The run's folder.
        by: Either "last" or "best".
        count: The greatest number to choose.
        best_by: The score that ranks them. By default it is the run's own train.best_by.

    Returns:
        The verified checkpoints by step, and the problem of each damaged one that was skipped.
    """
    store = Store(exp_dir)
    steps = store.steps()
    newest = store.newest_intact()[0] if by == "best" else None
    if newest:
        steps = store.best_steps(newest.state, best_by)
        if not steps:
            label = Ranking.from_state(newest.state, best_by).label
            raise Refused(f"No checkpoint in {exp_dir} is validated by {label}. Take the last one.")
    chosen: list[Checkpoint] = []
    damaged = {}
    for step in steps:
        if len(chosen) == count:
            break
        checkpoint = Checkpoint(store.path(step))
        problem = checkpoint.find_damage()
        if problem:
            damaged[checkpoint.folder] = problem
            continue
        newest = newest or checkpoint
        if checkpoint.is_same_model(newest):
            chosen.append(checkpoint)
    if newest and not chosen:
        raise Refused(
            f"{exp_dir} has no whole, validated checkpoint of its present model. Take the last."
        )
    if not chosen:
        store.newest_intact()  # This raises a more exact refusal if all are damaged.
        raise Refused(f"There is no checkpoint in {exp_dir}. Name a run that has saved one.")
    return sorted(chosen, key=lambda checkpoint: checkpoint.step), damaged


def too_few_error(exp_dir: Path, by: str, count: int, found: int) -> Refused:
    """Return the refusal to raise for a run that has too few checkpoints to average.

    Args:
        exp_dir: The run's folder.
        by: Either "last" or "best".
        count: The number that was asked for.
        found: The number that the run has.
    """
    return Refused(
        f"{exp_dir} has only {found} checkpoints to take the {by} {count} from. Average fewer, or "
        f"train with decode.average={count} decode.checkpoint={by}, which keeps enough."
    )


def describe_inputs(checkpoints: list[Checkpoint]) -> list[dict[str, Any]]:
    """Return the step and digest of each of `checkpoints`, as an average records them."""
    return [{"step": each.step, "digest": each.digest} for each in checkpoints]


def write_average(checkpoints: list[Checkpoint], folder: Path) -> Checkpoint:
    """Write the mean weights of `checkpoints` to `folder`, with all else from the newest.

    This takes the memory of the result and of one tensor's sum. An earlier average of the run in
    `folder` is replaced, and other files there stay. The caller must hold the folder's lock.
    """
    checkpoints = sorted(checkpoints, key=lambda checkpoint: checkpoint.step)
    newest = checkpoints[-1]
    _require_one_run(checkpoints)
    problem = why_not_writable(folder, checkpoints)
    if problem:
        raise Refused(f"{folder} is in use: {problem}. Name a new or an empty folder.")
    earlier = _list_files(Checkpoint(folder)) if files.is_in_use(folder) else []
    state = public_state(newest) | {"dev": None, "averaged": describe_inputs(checkpoints)}
    optional = {}
    if all(each.has(EMA) for each in checkpoints):
        optional[EMA] = _mean(checkpoints, EMA)
    else:
        state.pop("ema_updates", None)
    contents = Contents(_mean(checkpoints, MODEL), {}, state, public_attachments(newest), optional)
    _write(contents, folder, earlier)
    return Checkpoint(folder)


def why_not_writable(folder: Path, checkpoints: list[Checkpoint]) -> str | None:
    """Say why an average of `checkpoints` may not be written to `folder`, if it may not."""
    if not files.is_in_use(folder):
        return None
    found = Checkpoint(folder)
    if not (folder / CHECKSUMS).is_file():
        return "it holds no average"
    problem = found.find_damage()
    if problem:
        return f"its model has been edited or damaged ({problem})"
    if "averaged" not in found.state or found.state.get("exported"):
        return "it holds a checkpoint or an export"
    shares_an_input = any(each in found.state["averaged"] for each in describe_inputs(checkpoints))
    if _identify_run(found) != _identify_run(checkpoints[-1]) and not shares_an_input:
        return "it holds a model of another run"
    return None


def write_weights(
    checkpoint: Checkpoint, weights: dict[str, torch.Tensor], folder: Path, *, is_ema: bool
) -> None:
    """Write an export, which is stored as an average of one checkpoint.

    Args:
        checkpoint: The source of the settings, the tokenizer and the model's code.
        weights: The tensors to write.
        folder: The folder to write to.
        is_ema: Whether `weights` are the moving average.
    """
    state = {"averaged": describe_inputs([checkpoint]), "exported": True} | public_state(checkpoint)
    if not is_ema:
        state.pop("ema_updates", None)
    _write(Contents(weights, {}, state, public_attachments(checkpoint)), folder, [])


def _write(contents: Contents, folder: Path, replaces: list[str]) -> None:
    with files.add_files_to(folder, replaces) as scratch:
        write_checkpoint(scratch / "checkpoint", contents)
        for path in list((scratch / "checkpoint").iterdir()):
            path.rename(scratch / path.name)
        (scratch / "checkpoint").rmdir()


def _list_files(checkpoint: Checkpoint) -> list[str]:
    return [CHECKSUMS, *filter(checkpoint.has, os.listdir(checkpoint.folder))]


def _identify_run(checkpoint: Checkpoint) -> object:
    """Return the run's id, or without one the exp_dir that holds the checkpoint or average."""
    return checkpoint.state["run"] or checkpoint.folder.resolve().parent.parent


def _mean(checkpoints: list[Checkpoint], file: str) -> dict[str, torch.Tensor]:
    weights = dict(checkpoints[-1].read_each(file, checkpoints[-1].shapes(file)))
    for name, tensor in weights.items():
        if tensor.is_floating_point():
            total = torch.zeros_like(tensor, dtype=torch.float64)
            for checkpoint in checkpoints:
                total += checkpoint.read(file, name)
            tensor.copy_(total / len(checkpoints))
    return weights


def _require_one_run(checkpoints: list[Checkpoint]) -> None:
    newest = checkpoints[-1]
    steps = [each.step for each in checkpoints]
    for each in checkpoints:
        problem = None
        if "averaged" in each.state:
            problem = "is an average itself"
        elif _identify_run(each) != _identify_run(newest):
            problem = f"is from another run than {newest}"
        elif not each.is_same_model(newest):
            problem = f"is from before the model was changed, unlike {newest}"
        elif each.shapes(MODEL) != newest.shapes(MODEL):
            problem = f"has another shape than {newest}"
        elif each.pieces != newest.pieces:
            problem = f"has another tokenizer than {newest}"
        elif steps.count(each.step) > 1:
            problem = f"is one of two at step {each.step}"
        if problem:
            raise Refused(f"{each} {problem}. Average different checkpoints of one run and model.")
