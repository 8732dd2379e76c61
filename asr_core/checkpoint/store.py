"""The `checkpoints` folder of a run: finding, pruning and tidying."""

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

log = logging.getLogger(__name__)
_NAME = re.compile(r"step-(\d{8,})")


class Scored(NamedTuple):
    badness: float
    step: int


class Store:
    def __init__(self, exp_dir: Path) -> None:
        self.folder = exp_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def part(self, step: int, rank: int) -> Path:
        """Where a rank puts its shard of the optimizer's state, until the checkpoint is written."""
        return self.folder / f".{self.path(step).name}.parts" / str(rank) / OPTIMIZER

    def steps(self) -> list[int]:
        """Newest first."""
        matches = [_NAME.fullmatch(path.name) for path in self.folder.glob("step-*")]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def scores(self, since_step: int, ranking: Ranking) -> list[Scored]:
        """The validated checkpoints, best first, of the meters that were reset at `since_step`."""
        scores = []
        for step in self.steps():
            with suppress(OSError, ValueError, KeyError, TypeError):  # not validated, or damaged
                state = Checkpoint(self.path(step)).state
                if state["meters"]["since_step"] == since_step:
                    scores.append(Scored(ranking.badness(float(state["dev"][ranking.by])), step))
        return sorted(scores)

    def newest_whole(self) -> tuple[Checkpoint | None, dict[Path, str]]:
        """The newest checkpoint that verifies, and what is wrong with each newer one."""
        damaged: dict[Path, str] = {}
        for step in self.steps():
            checkpoint = Checkpoint(self.path(step))
            if (problem := checkpoint.damage()) is None:
                return checkpoint, damaged
            damaged[checkpoint.folder] = problem
        if damaged:
            problems = "".join(f"\n  {path}: {problem}" for path, problem in damaged.items())
            raise Refused(
                f"Every checkpoint is damaged:{problems}\nRestore one from a backup, or move "
                f"{self.folder} away to start from scratch."
            )
        return None, damaged

    def newest_with_whole_settings(self) -> Checkpoint | None:
        """This is quick, since it verifies no tensors."""
        return next(_with_whole_settings(map(self.path, self.steps())), None)

    def settings_for(self, choice: str, best_by: str | None) -> Checkpoint | None:
        """The checkpoint that decode.checkpoint=`choice` stands for, with unverified tensors."""
        if choice not in ("last", "best"):
            path = Path(choice).expanduser()
            run = Store(path.parent if path.name == "checkpoints" else path)
            named = _with_whole_settings([path.parent if path.is_file() else path])
            return next(named, None) or run.newest_with_whole_settings()
        newest = self.newest_with_whole_settings()
        if newest is None or choice == "last":
            return newest
        ranking = Ranking.of(newest.state, best_by)
        best = self.scores(newest.state["meters"]["since_step"], ranking)
        candidates = _with_whole_settings(self.path(each.step) for each in best)
        since = newest.state["model_since_step"]  # earlier ones are of another model
        return next((x for x in candidates if x.state["model_since_step"] == since), None)

    def save(self, step: int, contents: Contents) -> None:
        """The run's config.yaml follows its newest checkpoint, so it claims nothing untrained."""
        self._keep_added_files(self.path(step))
        write_checkpoint(self.path(step), contents)
        config = self.folder.parent / CONFIG
        if not config.is_file() or config.read_bytes() != contents.attachments[CONFIG]:
            files.write_text(config, contents.attachments[CONFIG].decode())

    def set_apart(self, damaged: Path) -> Path:
        """Rename a damaged checkpoint, so that it is neither pruned nor saved over."""
        kept = damaged.with_name(f"{damaged.name}.damaged")
        while kept.exists():
            kept = kept.with_name(f"{kept.name}+")
        return damaged.rename(kept)

    def prune(self, keep_last: int, keep_best: int, newest: dict[str, Any]) -> None:
        """`newest` is the state that has just been saved, which says what counts as best."""
        steps = self.steps()
        scores = self.scores(newest["meters"]["since_step"], Ranking.of(newest))
        kept = {*steps[:keep_last], *(best.step for best in scores[:keep_best])}
        for path in [self.path(step) for step in steps if step not in kept]:
            self._keep_added_files(path)
            # Renamed first: half a deleted checkpoint would look like a damaged one.
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.pruned")), ignore_errors=True)

    def tidy(self) -> None:
        """Clear up after a writer that died. Only the holder of the run's lock may do this."""
        for leftover in self.folder.glob(".step-????????*.*"):
            original = leftover.with_name(leftover.stem[1:])
            if leftover.suffix == ".replaced" and not original.exists():
                leftover.rename(original)
            else:
                shutil.rmtree(leftover, ignore_errors=True)

    def _keep_added_files(self, folder: Path) -> None:
        """Move what someone has put into a checkpoint out of the way of its deletion."""
        added = Checkpoint(folder).added_files() if folder.is_dir() else []
        if not added or folder.is_symlink():
            return
        kept = folder.with_name(f"{folder.name}.kept")
        if kept.exists():
            kept = files.free_name(kept)
        kept.mkdir()
        for path in added:
            path.rename(kept / path.name)
        log.warning(f"The files that were added to {folder} are now in {kept}.")


def _with_whole_settings(folders: Iterable[Path]) -> Iterator[Checkpoint]:
    checkpoints = (Checkpoint(folder) for folder in folders if folder.is_dir())
    return (each for each in checkpoints if not each.damage(in_tensors=False))


def open_checkpoint(path: Path, key: str) -> tuple[Checkpoint, dict[Path, str]]:
    """The verified checkpoint that the setting `key` names, and any that were passed over.

    `path` is a checkpoint's folder, a file in it, or a run, which stands for its newest.
    """
    folder = path.parent if path.is_file() and (path.parent / CHECKSUMS).exists() else path
    has_our_files = any((folder / name).exists() for name in (CHECKSUMS, STATE, OPTIMIZER))
    if has_our_files and not other_folders.transformers_folder(folder):
        if problem := Checkpoint(folder).damage():
            raise Refused(f"{key}: {folder} is damaged: {problem}. Name another checkpoint.")
        return Checkpoint(folder), {}
    run = folder.parent if folder.name == "checkpoints" else folder
    checkpoint, damaged = Store(run).newest_whole()
    if checkpoint is None:
        raise Refused(
            f"{key}: there is no checkpoint at {path}. {other_folders.describe(path)} Give the "
            "exp_dir of a run that has saved one, or a folder such as "
            "EXP_DIR/checkpoints/step-00000120."
        )
    return checkpoint, damaged


def passed_over(path: Path, problem: str) -> str:
    return f"{path} is damaged ({problem}), and is passed over."


def warn_of_damage(damaged: dict[Path, str]) -> None:
    for path, problem in damaged.items():
        log.warning(passed_over(path, problem))
