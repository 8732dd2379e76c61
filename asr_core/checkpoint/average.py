"""Averaging a run's checkpoints into a model: a checkpoint without optimizer state."""

from pathlib import Path
from typing import Any

import torch

from asr_core.errors import Refused
from asr_core.stored.format import EMA, MODEL, Checkpoint, Contents, write_checkpoint
from asr_core.stored.ranking import Ranking
from asr_core.stored.store import Store


def select(
    exp_dir: Path, by: str, count: int, best_by: str | None = None
) -> tuple[list[Checkpoint], dict[Path, str]]:
    """Up to `count` whole checkpoints, the "last" or the "best"; and any that were passed over.

    The best are those by the run's own train.best_by, unless `best_by` names another score.
    """
    store, chosen, damaged = Store(exp_dir), list[Checkpoint](), {}
    steps = store.steps()
    if by == "best" and (newest := store.newest_whole()[0]):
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
        else:
            chosen.append(checkpoint)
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
    """This holds the result, and one tensor's sum. All but the weights is the newest's."""
    *_, newest = checkpoints = sorted(checkpoints, key=lambda checkpoint: checkpoint.step)
    _check_one_run(checkpoints)
    more = {EMA: _mean(checkpoints, EMA)} if all(each.has(EMA) for each in checkpoints) else {}
    state = _without_optimizer(newest) | {"dev": None, "averaged": inputs_of(checkpoints)}
    contents = Contents(_mean(checkpoints, MODEL), {}, state, newest.attachments, more)
    write_checkpoint(folder, contents)
    return Checkpoint(folder)


def write_weights(checkpoint: Checkpoint, weights: dict[str, torch.Tensor], folder: Path) -> None:
    """As an average of that one checkpoint, which is how every release reads weights alone."""
    state = {"averaged": inputs_of([checkpoint])} | _without_optimizer(checkpoint)
    write_checkpoint(folder, Contents(weights, {}, state, checkpoint.attachments))


def _without_optimizer(checkpoint: Checkpoint) -> dict[str, Any]:
    return {key: x for key, x in checkpoint.state.items() if key not in ("optimizer", "extra")}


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
    def run_of(checkpoint: Checkpoint) -> object:
        return checkpoint.state.get("run") or checkpoint.folder.resolve().parent

    newest, steps = checkpoints[-1], [each.step for each in checkpoints]
    for each in checkpoints:
        problem = None
        if "averaged" in each.state:
            problem = "is an average itself"
        elif run_of(each) != run_of(newest):
            problem = f"is from another run than {newest}"
        elif each.shapes(MODEL) != newest.shapes(MODEL):
            problem = f"has another shape than {newest}"
        elif each.pieces != newest.pieces:
            problem = f"has another tokenizer than {newest}"
        elif steps.count(each.step) > 1:
            problem = f"is one of two at step {each.step}"
        if problem:
            raise Refused(f"{each} {problem}. Average different checkpoints of one run and model.")
