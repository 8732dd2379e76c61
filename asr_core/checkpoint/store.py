"""The `checkpoints` folder of a run: finding, saving and pruning checkpoints."""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from asr_core.checkpoint import other_folders
from asr_core.checkpoint.format import (
    CHECKSUMS,
    CONFIG,
    OPTIMIZER,
    STATE,
    Checkpoint,
    Contents,
    write_checkpoint,
)
from asr_core.checkpoint.ranking import Ranking
from asr_core.errors import Refused
from asr_core.storage import files
from asr_core.storage.locks import Lock

log = logging.getLogger(__name__)
_FOLDER_NAME = re.compile(r"step-(\d{8,})")


class RankedStep(NamedTuple):
    """The step of a validated checkpoint, in a form that sorts the best first."""

    sort_key: float  # lower is better
    step: int


class Store:
    """The checkpoints of the run in one `exp_dir`."""

    def __init__(self, exp_dir: Path) -> None:
        self.folder = exp_dir / "checkpoints"

    def lock(self) -> Lock:
        """Return the lock that a process must hold to write or prune.

        That is rank 0, except after the loss of a rank, when each survivor may save.
        """
        return Lock(self.folder.with_name(".save.lock"))

    def path(self, step: int) -> Path:
        """Return the folder of the checkpoint at `step`, whether or not it exists."""
        return self.folder / f"step-{step:08d}"

    def shard_path(self, step: int, rank: int) -> Path:
        """Return the temporary file for the optimizer shard of `rank` at `step`."""
        return self.folder / f".{self.path(step).name}.parts" / str(rank) / OPTIMIZER

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, newest first."""
        matches = [_FOLDER_NAME.fullmatch(path.name) for path in self.folder.glob("step-*")]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def last_step(self) -> int:
        """Return the step of the newest checkpoint, or 0 if there is none."""
        return max(self.steps(), default=0)

    def ranked(self, since_step: int, ranking: Ranking) -> list[RankedStep]:
        """Return the validated checkpoints, best first by `ranking`.

        Only those count whose meters were last reset at `since_step`.
        """
        ranked = []
        for step in self.steps():
            with suppress(OSError, ValueError, KeyError, TypeError):  # not validated, or damaged
                state = Checkpoint(self.path(step)).state
                if state["meters"]["since_step"] == since_step:
                    score = float(state["dev"][ranking.by])
                    ranked.append(RankedStep(ranking.sort_key(score), step))
        return sorted(ranked)

    def best_steps(self, newest: dict[str, Any], best_by: str | None = None) -> list[int]:
        """Return the validated steps, best first, by the score `best_by` or else the run's own.

        `newest` is the state of the newest checkpoint, which says what counts as best.
        """
        ranked = self.ranked(newest["meters"]["since_step"], Ranking.from_state(newest, best_by))
        return [each.step for each in ranked]

    def newest_intact(self) -> tuple[Checkpoint | None, dict[Path, str]]:
        """Return the newest checkpoint that verifies, and what is wrong with each newer one."""
        damaged: dict[Path, str] = {}
        for step in self.steps():
            checkpoint = Checkpoint(self.path(step))
            problem = checkpoint.find_damage()
            if problem is None:
                return checkpoint, damaged
            damaged[checkpoint.folder] = problem
        if damaged:
            problems = "".join(f"\n  {path}: {problem}" for path, problem in damaged.items())
            raise Refused(
                f"Every checkpoint is damaged:{problems}\nRestore one from a backup, or move "
                f"{self.folder} away to start from scratch."
            )
        return None, damaged

    def newest_with_intact_settings(self) -> Checkpoint | None:
        """Return the newest checkpoint that verifies apart from its tensors, which is quick."""
        return next(_with_intact_settings(map(self.path, self.steps())), None)

    def settings_for(self, choice: str, best_by: str | None) -> Checkpoint | None:
        """Return the checkpoint that decode.checkpoint=`choice` stands for, if there is one.

        Its tensors are not verified. `best_by` is the setting train.best_by.
        """
        if choice not in ("last", "best"):
            path = Path(choice).expanduser()
            run = Store(path.parent if path.name == "checkpoints" else path)
            named = _with_intact_settings([path.parent if path.is_file() else path])
            return next(named, None) or run.newest_with_intact_settings()
        newest = self.newest_with_intact_settings()
        if newest is None or choice == "last":
            return newest
        best = _with_intact_settings(map(self.path, self.best_steps(newest.state, best_by)))
        return next((each for each in best if each.is_same_model(newest)), None)

    def save(self, step: int, contents: Contents) -> None:
        """Write `contents` as the checkpoint at `step`, and then update the run's config.yaml.

        That file follows the newest checkpoint, so that it never claims settings which were not
        trained with.
        """
        self._rescue_added_files(self.path(step))
        write_checkpoint(self.path(step), contents)
        config = self.folder.parent / CONFIG
        if not config.is_file() or config.read_bytes() != contents.attachments[CONFIG]:
            files.write_text(config, contents.attachments[CONFIG].decode())

    def quarantine(self, damaged: Path) -> Path:
        """Rename the folder `damaged`, so that it is neither pruned nor saved over."""
        destination = damaged.with_name(f"{damaged.name}.damaged")
        while destination.exists():
            destination = destination.with_name(f"{destination.name}+")
        return damaged.rename(destination)

    def prune(self, keep_last: int, keep_best: int, newest: dict[str, Any]) -> None:
        """Delete all checkpoints but the `keep_last` newest and the `keep_best` best.

        `newest` is the state that has just been saved.
        """
        steps = self.steps()
        retained = {*steps[:keep_last], *self.best_steps(newest)[:keep_best]}
        for path in [self.path(step) for step in steps if step not in retained]:
            self._rescue_added_files(path)
            # It is renamed first, since a half-deleted checkpoint would look damaged.
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.pruned")), ignore_errors=True)

    def clean_up(self) -> None:
        """Clean up after a writer that died. No other may be at work."""
        for leftover in self.folder.glob(".step-????????*.*"):
            original = leftover.with_name(leftover.stem[1:])
            if leftover.suffix == ".replaced" and not original.exists():
                leftover.rename(original)
            else:
                shutil.rmtree(leftover, ignore_errors=True)

    def _rescue_added_files(self, folder: Path) -> None:
        """Move a user's files out of a checkpoint that is about to be deleted."""
        added = Checkpoint(folder).added_files() if folder.is_dir() else []
        if not added or folder.is_symlink():
            return
        destination = folder.with_name(f"{folder.name}.kept")
        if destination.exists():
            destination = files.free_name(destination)
        destination.mkdir()
        for path in added:
            path.rename(destination / path.name)
        log.warning(f"The files that were added to {folder} are now in {destination}.")


def _with_intact_settings(folders: Iterable[Path]) -> Iterator[Checkpoint]:
    checkpoints = (Checkpoint(folder) for folder in folders if folder.is_dir())
    return (each for each in checkpoints if not each.find_damage(in_tensors=False))


def open_checkpoint(path: Path, key: str) -> tuple[Checkpoint, dict[Path, str]]:
    """Return the verified checkpoint at `path`, and the damaged ones that were skipped.

    `path` is a checkpoint's folder, a file in it, or a run, which stands for its newest checkpoint.
    `key` names the setting in refusals.
    """
    folder = path.parent if path.is_file() and (path.parent / CHECKSUMS).exists() else path
    has_checkpoint_files = any((folder / name).exists() for name in (CHECKSUMS, STATE, OPTIMIZER))
    if has_checkpoint_files and not other_folders.transformers_folder(folder):
        problem = Checkpoint(folder).find_damage()
        if problem:
            raise Refused(f"{key}: {folder} is damaged: {problem}. Name another checkpoint.")
        return Checkpoint(folder), {}
    run = folder.parent if folder.name == "checkpoints" else folder
    checkpoint, damaged = Store(run).newest_intact()
    if checkpoint is None:
        raise Refused(
            f"{key}: there is no checkpoint at {path}. {other_folders.describe(path)} Give the "
            "exp_dir of a run that has saved one, or a folder such as "
            "EXP_DIR/checkpoints/step-00000120."
        )
    return checkpoint, damaged


def describe_skipped(path: Path, problem: str) -> str:
    """Return the message for the checkpoint at `path`, which is skipped because of `problem`."""
    return f"{path} is damaged ({problem}), and is passed over."


def warn_of_damage(damaged: dict[Path, str]) -> None:
    """Log a warning for each checkpoint in `damaged`, which maps folders to their problems."""
    for path, problem in damaged.items():
        log.warning(describe_skipped(path, problem))
