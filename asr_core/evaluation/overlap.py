"""Finding the utterances of the scored sets that the model has been trained on."""

import logging
from collections.abc import Callable
from pathlib import Path

from asr_core.checkpoint.format import Checkpoint
from asr_core.data.manifest import Manifest
from asr_core.data.prepare.overlap import find_overlap
from asr_core.data.prepare.sets import find_training_set
from asr_core.errors import Refused

log = logging.getLogger(__name__)


def find_overlaps(
    sets: dict[str, Manifest],
    checkpoint: Checkpoint,
    prepared_dir: Path,
    prepare_train: Callable[[], Manifest] | None,
) -> dict[str, list[str] | None]:
    """Return each set's ids that are in the training set, or None where that is unknown.

    Args:
        sets: The sets to be scored, by name.
        checkpoint: The checkpoint, which identifies its training set.
        prepared_dir: The folder in which to look for that set.
        prepare_train: Prepares the training set, in case it is no longer there.
    """
    fingerprint = checkpoint.state["plan"]["fingerprint"]
    train = find_training_set(prepared_dir, fingerprint)
    problem = f"it is not in {prepared_dir}."
    if train is None and prepare_train:
        try:
            train = prepare_train()
        except Refused as refusal:
            problem = f"it is not in {prepared_dir}, and cannot be prepared. {refusal}"
    if train is None:
        log.warning(f"The sets are not compared with the run's training set: {problem}")
        return dict.fromkeys(sets)
    found = {name: find_overlap(each, train) for name, each in sets.items()}
    if train.fingerprint == fingerprint:
        return dict(found)
    log.warning(
        f"The run's training set is not in {prepared_dir}, and data.train now gives another. The "
        "sets are compared with that, which may miss utterances that the model was trained on."
    )
    return {name: ids or None for name, ids in found.items()}
