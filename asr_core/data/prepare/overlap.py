"""The utterances that a dev or test set shares with the training set."""

import logging
import os

import numpy as np

from asr_core.data.cuts import Cut, file_of, place_of
from asr_core.data.manifest import Manifest

log = logging.getLogger(__name__)
_CHECKED_AT_EACH_START = 300_000


def find_overlap(prepared: Manifest, train: Manifest, *, most: int | None = None) -> list[str]:
    """Return the sorted ids of `prepared` whose audio, or a copy of it, is in `train` too.

    Only rows of the same length can match. With `most`, an even sample of so many is compared.
    """
    cuts = map(prepared.entry, range(len(prepared)))
    known: dict[tuple[object, ...], list[str]] = {}
    for cut in cuts:
        for mark in _marks(cut):
            known.setdefault(mark, []).append(cut["id"])
    rows = np.flatnonzero(np.isin(train.milliseconds, prepared.milliseconds))
    if most:
        rows = rows[:: 1 + len(rows) // most]
    marks = (mark for row in rows.tolist() for mark in _marks(train.entry(row)))
    return sorted({name for mark in marks for name in known.get(mark, ())})


def warn_of_overlap(name: str, prepared: Manifest, train: Manifest) -> None:
    """Log the set's utterances that training has too. Of a very large one a sample is compared."""
    if shared := find_overlap(prepared, train, most=_CHECKED_AT_EACH_START):
        some = ", ".join(shared[:10]) + (", ..." if len(shared) > 10 else "")
        log.warning(
            f"{name}: {len(shared)} of its {len(prepared)} utterances are also in the training "
            f"set, so its WER will be too good: {some}"
        )


def _marks(cut: Cut) -> list[tuple[object, ...]]:
    span = round(cut["start"], 2), round(cut["duration"], 2)
    text = cut["supervisions"][0]["text"]
    return [(os.path.normpath(file_of(cut)), place_of(cut)), (cut["id"], text, span)]
