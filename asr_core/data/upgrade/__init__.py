"""The versions of plans, of prepared sets and of `sets.json`. No other package knows of them.

    release  plan      prepared set
    0.1.0    1         1: lengths from headers, libsndfile alone, channels averaged blindly
    0.9.0    1 and 2   2: markers as words, no spoken signs, no repeated ids, fewer columns;
                          times that count decoded samples, surround sound averaged
    today    3         3

An earlier release's sets are never trained on. They are made again by today's readers, and serve
only to tell whether that has given the same data. If not, a run goes on with the corrected data,
unless it is the user who has changed them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr_core.checkpoint.format import Checkpoint
from asr_core.data.load import plan
from asr_core.data.prepare import dataset_records
from asr_core.data.prepare.dataset_records import DatasetRecord, InitialDatasets
from asr_core.data.prepare.preparation import TrainingData
from asr_core.data.upgrade.released_run import ReleasedRun
from asr_core.scoring.rates import WER, choose_rate


@dataclass(frozen=True)
class Corrections:
    """How today's reading of a run's unchanged files differs from the one that it began with."""

    train: str | None = None  # an example of a difference in the training set
    dev: str | None = None  # likewise in the dev set
    rate: str | None = None  # the error rate that takes the place of WER


def read_plan(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the state of the plan in `checkpoint`, in today's form."""
    unset = {"shares": None, "parts": None, "crop_seconds": None}  # Versions 1 and 2 omit these.
    return unset | dict(checkpoint.state["plan"]) | {"version": plan.VERSION}


def read_initial_datasets(
    checkpoint: Checkpoint, exp_dir: Path, prepared_dir: Path, resets: Collection[str]
) -> InitialDatasets:
    """Return what is known of the sets that a checkpoint's run began with.

    Args:
        checkpoint: The checkpoint to resume from.
        exp_dir: The folder of the run that resumes.
        prepared_dir: Where an earlier release's sets may still be.
        resets: The `checkpoint.reset_*` flags in effect, which free the run from its sets.
    """
    fingerprint = checkpoint.state["plan"]["fingerprint"]
    run_dirs = _list_run_dirs(checkpoint, exp_dir)
    records: dict[str, DatasetRecord] = {}
    find_fallback = None
    if _is_current(checkpoint):
        for run_dir in run_dirs:
            records = records or dataset_records.read_records(run_dir, fingerprint)
    else:
        run = ReleasedRun(checkpoint, run_dirs, prepared_dir)
        records = run.read_records()
        find_fallback = run.find_fallback
    return InitialDatasets(
        fingerprint,
        records,
        keeps_train="reset_dataloader" not in resets,
        keeps_dev="reset_meters" not in resets,
        find_fallback=find_fallback,
    )


def find_corrections(
    checkpoint: Checkpoint, exp_dir: Path, settings: Mapping[str, Any], data: TrainingData
) -> Corrections:
    """Compare today's data with those that an earlier release has given a run.

    Args:
        checkpoint: The checkpoint to resume from. One of today's needs no corrections.
        exp_dir: The folder of the run that resumes.
        settings: Its config, as nested dicts.
        data: The sets that have been prepared under those settings.
    """
    if _is_current(checkpoint):
        return Corrections()
    prepared_dir = Path(settings["data"]["prepared_dir"])
    run = ReleasedRun(checkpoint, _list_run_dirs(checkpoint, exp_dir), prepared_dir)
    train = run.find_train_correction(settings, data)
    dev = run.find_dev_correction(data.dev, is_likely=train is not None)
    rate = choose_rate(data.dev.sample_texts())
    was_ranked_by_wer = run.began_with_first_release and checkpoint.state["best_by"] == WER.name
    is_automatic = data.tokenizer and settings["train"]["best_by"] == "auto"
    changes_rate = was_ranked_by_wer and is_automatic and rate.name != WER.name
    return Corrections(train, dev, rate.label if changes_rate else None)


def _is_current(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.state["plan"]["version"] == plan.VERSION)


def _list_run_dirs(checkpoint: Checkpoint, exp_dir: Path) -> list[Path]:
    """Return where `sets.json` may be. A checkpoint from another run has its records there."""
    folders = exp_dir.resolve(), checkpoint.folder.parent.parent.resolve()
    return list(dict.fromkeys(folders))
