"""Audio without transcripts, heard in crops, however long its recordings are."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

from tqdm import tqdm

from asr_core.corpora.split import split_dev
from asr_core.corpora.utterance import LeftOut, Listing, Utterance
from asr_core.data.config import DataConfig
from asr_core.data.prepare import commands, indexing
from asr_core.data.prepare.cut_maker import CutMaker
from asr_core.data.prepare.preparation import TrainingData, prepare_training
from asr_core.errors import require
from asr_core.features.augment import Augmentation
from asr_core.storage import files

_MARGIN = 0.25  # of a crop: by so much a piece reaches into each of its neighbours
_MOST_SECONDS = 300


def prepare_untranscribed(
    data: DataConfig,
    *,
    train: Listing,
    dev: Listing | None,
    crop_seconds: float,
    dev_fraction: float = 0.1,
) -> TrainingData:
    """Each epoch hears another crop of each utterance, and of a long one as many as it holds.

    Without `dev`, a share of `train` is held out.
    """
    is_sane = 0.5 <= crop_seconds <= _MOST_SECONDS
    require(is_sane, "data.crop_seconds", crop_seconds, f"from 0.5 to {_MOST_SECONDS}")
    train = _in_pieces(train, crop_seconds, Path(data.prepared_dir))
    if dev is None:
        train, dev = split_dev(train, dev_fraction)
    else:
        dev = _in_pieces(dev, crop_seconds, Path(data.prepared_dir))
    return prepare_training(
        data,
        None,
        train=train,
        dev=dev,
        augmentation=Augmentation(data.speeds),
        _crop_seconds=crop_seconds,
    )


def pieces(start: float, seconds: float, crop: float) -> list[tuple[float, float]]:
    """The start and the duration of each. All hold a crop, and leave it room to move."""
    count, margin = max(1, round(seconds / crop)), _MARGIN * crop
    edges = [seconds * n / count for n in range(count + 1)]
    spans = [(max(0, a - margin), min(seconds, b + margin)) for a, b in pairwise(edges)]
    return [(start + first, last - first) for first, last in spans]


def _in_pieces(whole: Listing, crop: float, prepared_dir: Path) -> Listing:
    @cache
    def long_ones() -> dict[str, tuple[float, float]]:
        files.make_folder(prepared_dir, "data.prepared_dir")
        maker = CutMaker(prepared_dir / commands.FOLDER)
        pairs = indexing.with_cuts(whole, maker, {})
        return {
            each.id: (cut["start"], cut["duration"])
            for each, cut in tqdm(pairs, "lengths", unit=" recordings", leave=False, disable=None)
            if isinstance(cut, dict) and round(cut["duration"] / crop) > 1
        }

    def read() -> Iterator[Utterance | LeftOut]:
        for each in whole:
            if isinstance(each, LeftOut) or each.id not in long_ones():
                yield each
                continue
            for number, (start, seconds) in enumerate(pieces(*long_ones()[each.id], crop)):
                yield replace(each, id=f"{each.id}#{number}", start=start, duration=seconds)

    return Listing(f"{whole.key} in pieces of {crop}", read)
