"""How much of the training data may lack a text, or be left out, before training is refused."""

import numpy as np

from asr_core.data.config import DataConfig
from asr_core.data.manifest import LEFT_OUT, Manifest
from asr_core.data.prepare import review
from asr_core.data.prepare.length_filter import TEXT_TOO_LONG
from asr_core.data.prepare.writing import FILTERED
from asr_core.errors import Refused

_REMEDIES = {
    FILTERED: "Cut long recordings into segments, as `asr align` does, or change "
    "data.min_seconds and data.max_seconds",
    TEXT_TOO_LONG: "Check that the transcripts belong to the audio, or take longer tokens",
}


def require_texts(data: DataConfig, train: Manifest) -> None:
    """Refuse a `train` set with more empty transcripts than `data.max_empty` allows."""
    empty = np.flatnonzero(train.characters == 0)
    if len(empty) > data.max_empty * len(train):
        raise Refused(
            f"{len(empty)} of the {len(train)} training utterances have an empty text, such as "
            f"{train.id(int(empty[0]))}, and would be trained as silence. That is "
            f"{len(empty) / len(train):.0%}, more than data.max_empty={data.max_empty:g} allows. "
            f"{train.folder / review.LIST} lists them. Transcribe or remove those rows. If they "
            "do hold no speech, raise data.max_empty."
        )


def require_hours(data: DataConfig, train: Manifest) -> None:
    """Refuse a `train` set that has lost more of its hours than `data.max_left_out` allows."""
    if train.share_left_out > data.max_left_out:
        causes = train.hours_left_out
        cause = max(causes, key=causes.__getitem__)
        remedy = _REMEDIES.get(cause, "Check the audio files, and the paths to them")
        raise Refused(
            f"{train.share_left_out:.0%} of the training hours are left out, more than "
            f"data.max_left_out={data.max_left_out:g} allows. The main cause: {cause}. "
            f"{train.folder / LEFT_OUT} lists them. {remedy}. To train on the rest as it is, raise "
            "data.max_left_out."
        )
