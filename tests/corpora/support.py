"""Preparing a manifest, and looking at what training would get of it."""

import csv

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.data import Augmentation, DataConfig, prepare_set
from asr_core.data.load.plan import item_at
from asr_core.data.load.reader import Reader
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.tokenizer import TextConfig


def prepared(path, text=None, **options):
    listing = read_corpus([path], text or TextConfig(), ReadOptions(**options))
    return prepare_set(DataConfig(prepared_dir=str(path.parent / "prepared")), "test", listing)


def features(manifest, row=0, speed=1.0, **options):
    reader = Reader(manifest, build_extractor(FeatureConfig(**options)), None, Augmentation(), 0, 0)
    result = reader.read(item_at(manifest, row, speed), lambda: None)
    return getattr(result, "features", result)


def samples_of(manifest, row=0):
    return features(manifest, row, kind="waveform")[:, 0]


def spans(manifest):
    """The id, start, seconds and text of each utterance."""
    cuts = map(manifest.cut, range(len(manifest)))
    return [(x.id, round(x.start, 3), round(x.duration, 3), x.supervisions[0].text) for x in cuts]


def table_of(folder, *rows):
    with (folder / "list.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return folder / "list.csv"
