"""Audio without transcripts, which is trained on in crops, however long its recordings are."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

from tqdm import tqdm

from asr_core.corpora.split import split_dev
from asr_core.corpora.utterance import LeftOut, Listing, Utterance
from asr_core.data.config import DataConfig
from asr_core.data.prepare.cut_maker import CutMaker
from asr_core.data.prepare.preparation import TrainingData, prepare_training
from asr_core.errors import require
from asr_core.features.augment import Augmentation
from asr_core.storage import files

_OVERLAP = 0.25  # of a crop: by so much a piece reaches into each of its neighbours
_MAX_CROP_SECONDS = 300


def prepare_untranscribed(
    data: DataConfig,
    *,
    train: Listing,
    dev: Listing | None,
    crop_seconds: float,
    dev_fraction: float = 0.1,
) -> TrainingData:
    """Prepare audio for pretraining, without a tokenizer.

    Each epoch takes another crop of each utterance, and of a long one as many as it holds.

    Args:
        data: The `data` settings.
        train: The training audio.
        dev: The dev audio, or None to hold a share of `train` out.
        crop_seconds: The length of a crop.
        dev_fraction: That share.
    """
    is_valid = 0.5 <= crop_seconds <= _MAX_CROP_SECONDS
    require(is_valid, "data.crop_seconds", crop_seconds, f"from 0.5 to {_MAX_CROP_SECONDS}")
    train = _split_long_utterances(train, crop_seconds, Path(data.prepared_dir))
    if dev is None:
        train, dev = split_dev(train, dev_fraction)
    else:
        dev = _split_long_utterances(dev, crop_seconds, Path(data.prepared_dir))
    return prepare_training(
        data,
        None,
        train=train,
        dev=dev,
        augmentation=Augmentation(data.speeds),
        _crop_seconds=crop_seconds,
    )


def split_span(start: float, seconds: float, crop: float) -> list[tuple[float, float]]:
    """Cut the `seconds` from `start` into pieces, and return the start and the duration of each.

    They overlap, so that a crop of `crop` seconds fits into each at several positions.
    """
    count = max(1, round(seconds / crop))
    overlap = _OVERLAP * crop
    edges = [seconds * n / count for n in range(count + 1)]
    pieces = []
    for left, right in pairwise(edges):
        first = max(0, left - overlap)
        last = min(seconds, right + overlap)
        pieces.append((start + first, last - first))
    return pieces


def _split_long_utterances(listing: Listing, crop: float, prepared_dir: Path) -> Listing:
    @cache
    def find_long_spans() -> dict[str, tuple[float, float]]:
        files.make_folder(prepared_dir, "data.prepared_dir")
        pairs = CutMaker(prepared_dir).make_all(listing, {})
        progress = tqdm(pairs, "lengths", unit=" recordings", leave=False, disable=None)
        return {
            utterance.id: (cut["start"], cut["duration"])
            for utterance, cut in progress
            if isinstance(cut, dict) and round(cut["duration"] / crop) > 1
        }

    def read() -> Iterator[Utterance | LeftOut]:
        for utterance in listing:
            if isinstance(utterance, LeftOut) or utterance.id not in find_long_spans():
                yield utterance
                continue
            pieces = split_span(*find_long_spans()[utterance.id], crop)
            for number, (start, seconds) in enumerate(pieces):
                name = f"{utterance.id}#{number}"
                yield replace(utterance, id=name, start=start, duration=seconds)

    return Listing(f"{listing.key} in pieces of {crop}", read)
