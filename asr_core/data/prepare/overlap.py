"""The utterances that a dev or test set shares with the training set."""

import logging
import os

import numpy as np

from asr_core.data.cuts import Cut, get_main_file, locate_in_file
from asr_core.data.manifest import Manifest

log = logging.getLogger(__name__)
_MAX_ROWS_AT_START = 300_000


def find_overlap(prepared: Manifest, train: Manifest, *, most: int | None = None) -> list[str]:
    """Return the sorted ids of a held-out set whose audio, or a copy of it, is trained on too.

    Args:
        prepared: The held-out set.
        train: The training set. Only its rows of the same length as a held-out one are read.
        most: If it is given, an even sample of at most so many of those rows is compared.
    """
    ids_by_key: dict[tuple[object, ...], list[str]] = {}
    for cut in prepared.entries():
        for key in _make_keys(cut):
            ids_by_key.setdefault(key, []).append(cut["id"])
    rows = np.flatnonzero(np.isin(train.milliseconds, prepared.milliseconds))
    if most:
        rows = rows[:: 1 + len(rows) // most]
    shared: set[str] = set()
    for row in rows.tolist():
        for key in _make_keys(train.entry(row)):
            shared.update(ids_by_key.get(key, ()))
    return sorted(shared)


def warn_of_overlap(name: str, prepared: Manifest, train: Manifest) -> None:
    """Log the utterances that a held-out set shares with training.

    Args:
        name: The held-out set's name, for the log.
        prepared: That set.
        train: The training set. Of a very large one a sample is compared.
    """
    shared = find_overlap(prepared, train, most=_MAX_ROWS_AT_START)
    if shared:
        examples = ", ".join(shared[:10]) + (", ..." if len(shared) > 10 else "")
        log.warning(
            f"{name}: {len(shared)} of its {len(prepared)} utterances are also in the training "
            f"set, so its WER will be too good: {examples}"
        )


def _make_keys(cut: Cut) -> list[tuple[object, ...]]:
    """Return a key that the same audio has too, and one that a copy of the utterance has."""
    span = round(cut["start"], 2), round(cut["duration"], 2)
    text = cut["supervisions"][0]["text"]
    return [(os.path.normpath(get_main_file(cut)), locate_in_file(cut)), (cut["id"], text, span)]
