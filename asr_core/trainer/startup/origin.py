"""Deciding what a start goes on from. A restore or a reset happens once."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asr_core.checkpoint.config import CheckpointConfig
from asr_core.checkpoint.format import (
    CHECKSUMS,
    MODEL,
    OPTIMIZER,
    STATE,
    Checkpoint,
    ImportedCheckpoint,
)
from asr_core.checkpoint.store import Store, open_checkpoint
from asr_core.errors import Refused
from asr_core.models.loading import open_imported
from asr_core.storage import files
from asr_core.text import TextConfig


@dataclass(frozen=True)
class Origin:
    kind: str  # "scratch", "resume", "restore" or "finetune"
    checkpoint: Checkpoint | None
    resets: list[str]  # those still to be carried out
    requests: dict[str, Any]  # kept in each checkpoint, to tell later starts what has been done
    damaged: dict[Path, str] = field(default_factory=dict)  # in this run, and passed over
    damaged_source: dict[Path, str] = field(default_factory=dict)  # in the run restored from
    foreign: Path | None = None  # a file of weights to fine-tune from, in place of a checkpoint

    @property
    def imported(self) -> ImportedCheckpoint | None:
        return self.checkpoint if isinstance(self.checkpoint, ImportedCheckpoint) else None

    @property
    def goes_on(self) -> Checkpoint | None:
        """The checkpoint, if it is ours and this start keeps its place in the data."""
        return None if self.kind == "finetune" or self.imported else self.checkpoint


def find_origin(store: Store, config: CheckpointConfig, text: TextConfig | None = None) -> Origin:
    own, damaged = store.newest_whole()
    done = own.state["requests"] if own else {"source": None, "resets": []}
    given = config.restore_file or config.finetune_from_model
    kind = "restore" if config.restore_file else "finetune"
    if given is None or _was_taken(done["source"], kind, Path(given)):
        resets = [name for name in config.resets if own and name not in done["resets"]]
        requests = {"source": done["source"], "resets": config.resets}
        return Origin("resume" if own else "scratch", own, resets, requests, damaged)

    key = "checkpoint.restore_file" if kind == "restore" else "checkpoint.finetune_from_model"
    path, source, damaged_source = Path(given).expanduser(), None, dict[Path, str]()
    if not _is_foreign(path):
        source, damaged_source = open_checkpoint(path, key)
    elif imported := open_imported(path, text, of_any_model=kind == "restore"):
        source = imported
    elif kind == "restore":
        raise Refused(
            f"{key}={given} is not one of our checkpoints or a whole one of fairseq's, so only "
            "its weights can be used. Set checkpoint.finetune_from_model to it instead."
        )
    step = source.step if source and kind == "restore" else 0
    digest = source.digest if source else files.sha256(path)
    if own and step < own.step:
        raise Refused(
            f"{key}={given} would go on from step {step}, but {store.folder.parent} is at step "
            f"{own.step}, and a run's step never goes back. Set another exp_dir, or drop {key} "
            "to resume this run."
        )
    if own and step == own.step and digest != own.digest:
        raise Refused(f"{key}={given} would replace {own}. Set another exp_dir.")
    taken = {"kind": kind, "path": given, "digest": digest}
    requests = {"source": taken, "resets": config.resets}
    foreign = None if source else path
    return Origin(kind, source, config.resets, requests, damaged, damaged_source, foreign)


def _is_foreign(path: Path) -> bool:
    is_ours = (
        path.name in (MODEL, OPTIMIZER, STATE, CHECKSUMS) and (path.parent / CHECKSUMS).exists()
    )
    return path.is_file() and not is_ours


def _was_taken(taken: dict[str, str] | None, kind: str, path: Path) -> bool:
    """Whether `path` is the source that the run has taken, which may have moved or gone since."""
    if taken is None or taken["kind"] != kind:
        return False
    if Path(taken["path"]) == path:
        return True
    listings = [
        path,
        path / CHECKSUMS,
        path.parent / CHECKSUMS,
        *path.glob(f"checkpoints/*/{CHECKSUMS}"),
    ]
    return any(each.is_file() and files.sha256(each) == taken["digest"] for each in listings)
