"""Averaging a run's checkpoints into a model: a checkpoint without optimizer state."""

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
    """Up to `count` whole checkpoints, the "last" or the "best"; and any that were passed over.

    The best are those by the run's own train.best_by, unless `best_by` names another score.
    Those from before an accepted change of the model are of another model, and are left out.
    """
    store, chosen, damaged = Store(exp_dir), list[Checkpoint](), {}
    steps = store.steps()
    newest = store.newest_whole()[0] if by == "best" else None
    if newest:
        ranking = Ranking.of(newest.state, best_by)
        steps = [each.step for each in store.scores(newest.state["meters"]["since_step"], ranking)]
        if not steps:
            raise Refused(
                f"No checkpoint in {exp_dir} is validated by {ranking.label}. Take the last one."
            )
    for checkpoint in (Checkpoint(store.path(step)) for step in steps):
        if len(chosen) == count:
            break
        if problem := checkpoint.damage():
            damaged[checkpoint.folder] = problem
            continue
        newest = newest or checkpoint
        if checkpoint.state["model_since_step"] == newest.state["model_since_step"]:
            chosen.append(checkpoint)
    if newest and not chosen:
        raise Refused(
            f"{exp_dir} has no whole, validated checkpoint of its present model. Take the last."
        )
    if not chosen:
        store.newest_whole()  # which says so if all are damaged
        raise Refused(f"There is no checkpoint in {exp_dir}. Name a run that has saved one.")
    return sorted(chosen, key=lambda checkpoint: checkpoint.step), damaged


def too_few(exp_dir: Path, by: str, count: int, found: int) -> Refused:
    return Refused(
        f"{exp_dir} has only {found} checkpoints to take the {by} {count} from. Average fewer, or "
        f"train with decode.average={count} decode.checkpoint={by}, which keeps enough."
    )


def inputs_of(checkpoints: list[Checkpoint]) -> list[dict[str, Any]]:
    return [{"step": each.step, "digest": each.digest} for each in checkpoints]


def write_average(checkpoints: list[Checkpoint], folder: Path) -> Checkpoint:
    """Write the mean of the weights, with all else from the newest checkpoint.

    It takes the memory of the result and of one tensor's sum. An earlier average of the run in
    `folder` is replaced, and other files there stay. The caller holds the folder's lock.
    """
    *_, newest = checkpoints = sorted(checkpoints, key=lambda checkpoint: checkpoint.step)
    _check_one_run(checkpoints)
    if problem := obstacle(folder, checkpoints):
        raise Refused(f"{folder} is in use: {problem}. Name a new or an empty folder.")
    earlier = _files_of(Checkpoint(folder)) if files.is_in_use(folder) else []
    state = public_state(newest) | {"dev": None, "averaged": inputs_of(checkpoints)}
    more = {}
    if all(each.has(EMA) for each in checkpoints):
        more[EMA] = _mean(checkpoints, EMA)
    else:
        state.pop("ema_updates", None)
    contents = Contents(_mean(checkpoints, MODEL), {}, state, public_attachments(newest), more)
    _write(contents, folder, earlier)
    return Checkpoint(folder)


def obstacle(folder: Path, checkpoints: list[Checkpoint]) -> str | None:
    """Say why an average of `checkpoints` may not be written to `folder`, if it may not."""
    if not files.is_in_use(folder):
        return None
    found = Checkpoint(folder)
    if not (folder / CHECKSUMS).is_file():
        return "it holds no average"
    if problem := found.damage():
        return f"its model has been edited or damaged ({problem})"
    if "averaged" not in found.state or found.state.get("exported"):
        return "it holds a checkpoint or an export"
    shares_an_input = any(each in found.state["averaged"] for each in inputs_of(checkpoints))
    if _run_of(found) != _run_of(checkpoints[-1]) and not shares_an_input:
        return "it holds a model of another run"
    return None


def write_weights(
    checkpoint: Checkpoint, weights: dict[str, torch.Tensor], folder: Path, *, is_ema: bool
) -> None:
    """Write an export, which is stored as an average of that one checkpoint."""
    state = {"averaged": inputs_of([checkpoint]), "exported": True} | public_state(checkpoint)
    if not is_ema:
        state.pop("ema_updates", None)
    _write(Contents(weights, {}, state, public_attachments(checkpoint)), folder, [])


def _write(contents: Contents, folder: Path, replaces: list[str]) -> None:
    with files.adding_to(folder, replaces) as scratch:
        write_checkpoint(scratch / "whole", contents)
        for path in list((scratch / "whole").iterdir()):
            path.rename(scratch / path.name)
        (scratch / "whole").rmdir()


def _files_of(checkpoint: Checkpoint) -> list[str]:
    return [CHECKSUMS, *filter(checkpoint.has, os.listdir(checkpoint.folder))]


def _run_of(checkpoint: Checkpoint) -> object:
    """Without an id, a run is known by the exp_dir that its checkpoints and averages are in."""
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


def _check_one_run(checkpoints: list[Checkpoint]) -> None:
    newest, steps = checkpoints[-1], [each.step for each in checkpoints]
    for each in checkpoints:
        problem = None
        if "averaged" in each.state:
            problem = "is an average itself"
        elif _run_of(each) != _run_of(newest):
            problem = f"is from another run than {newest}"
        elif each.state["model_since_step"] != newest.state["model_since_step"]:
            problem = f"is from before the model was changed, unlike {newest}"
        elif each.shapes(MODEL) != newest.shapes(MODEL):
            problem = f"has another shape than {newest}"
        elif each.pieces != newest.pieces:
            problem = f"has another tokenizer than {newest}"
        elif steps.count(each.step) > 1:
            problem = f"is one of two at step {each.step}"
        if problem:
            raise Refused(f"{each} {problem}. Average different checkpoints of one run and model.")
