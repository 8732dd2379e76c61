"""Deciding what a start continues from. Each restore or reset is carried out only once."""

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
    """The checkpoint that a start begins with, if any, and the way in which it is used."""

    kind: str  # "scratch", "resume", "restore" or "finetune"
    checkpoint: Checkpoint | None
    resets: list[str]  # those still to be carried out
    requests: dict[str, Any]  # stored in checkpoints, to tell later starts what has been done
    damaged: dict[Path, str] = field(default_factory=dict)  # in this run, and passed over
    damaged_source: dict[Path, str] = field(default_factory=dict)  # in the run restored from
    foreign: Path | None = None  # a file of weights to fine-tune from, in place of a checkpoint

    @property
    def imported(self) -> ImportedCheckpoint | None:
        """The checkpoint, if another toolkit has written it."""
        return self.checkpoint if isinstance(self.checkpoint, ImportedCheckpoint) else None

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint, if this start continues its run: no import and no fine-tuning."""
        return None if self.kind == "finetune" or self.imported else self.checkpoint

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint, if it is the run's own newest and this start resumes from it."""
        return self.checkpoint if self.kind == "resume" else None

    def has_new_vocabulary(self, config: CheckpointConfig) -> bool:
        """Return whether this start carries out the checkpoint.new_vocabulary of `config`."""
        return config.new_vocabulary and self.kind == "finetune"


def find_origin(store: Store, config: CheckpointConfig, text: TextConfig | None = None) -> Origin:
    """Choose between the newest checkpoint in `store` and the source that `config` names.

    The vocabulary of an imported checkpoint is put in the case of `text`.
    """
    newest, damaged = store.newest_intact()
    done = newest.state["requests"] if newest else {"source": None, "resets": []}
    given = config.restore_file or config.finetune_from_model
    kind = "restore" if config.restore_file else "finetune"
    if given is None or _is_known_source(done["source"], kind, Path(given)):
        resets = [name for name in config.resets if newest and name not in done["resets"]]
        requests = {"source": done["source"], "resets": config.resets}
        return Origin("resume" if newest else "scratch", newest, resets, requests, damaged)

    key = "checkpoint.restore_file" if kind == "restore" else "checkpoint.finetune_from_model"
    path = Path(given).expanduser()
    source = None
    damaged_source: dict[Path, str] = {}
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
    if newest and step < newest.step:
        raise Refused(
            f"{key}={given} would go on from step {step}, but {store.folder.parent} is at step "
            f"{newest.step}, and a run's step never goes back. Set another exp_dir, or drop {key} "
            "to resume this run."
        )
    if newest and step == newest.step and digest != newest.digest:
        raise Refused(f"{key}={given} would replace {newest}. Set another exp_dir.")
    source_record = {"kind": kind, "path": given, "digest": digest}
    requests = {"source": source_record, "resets": config.resets}
    foreign = None if source else path
    return Origin(kind, source, config.resets, requests, damaged, damaged_source, foreign)


def _is_foreign(path: Path) -> bool:
    """Return whether `path` is a single file that belongs to none of our checkpoints."""
    is_in_checkpoint = (
        path.name in (MODEL, OPTIMIZER, STATE, CHECKSUMS) and (path.parent / CHECKSUMS).exists()
    )
    return path.is_file() and not is_in_checkpoint


def _is_known_source(source_record: dict[str, str] | None, kind: str, path: Path) -> bool:
    """Return whether the run has started from `path`, which may have moved or gone since."""
    if source_record is None or source_record["kind"] != kind:
        return False
    if Path(source_record["path"]) == path:
        return True
    listings = [
        path,
        path / CHECKSUMS,
        path.parent / CHECKSUMS,
        *path.glob(f"checkpoints/*/{CHECKSUMS}"),
    ]
    return any(
        each.is_file() and files.sha256(each) == source_record["digest"] for each in listings
    )
