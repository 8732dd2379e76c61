"""From a corpus to batches: preparation, the data plan and loading."""

from asr_core.corpora.utterance import Listing, Utterance
from asr_core.data.config import DataConfig
from asr_core.data.load.batch import Batch
from asr_core.data.load.views import TwoViews, for_two_views
from asr_core.data.manifest import Manifest
from asr_core.data.prepare.download import download_folder, fetch_archive, missing_corpus
from asr_core.data.prepare.overlap import find_overlap, warn_of_overlap
from asr_core.data.prepare.preparation import (
    TrainingData,
    prepare_set,
    prepare_training,
    warn_of_characters,
)
from asr_core.data.prepare.untranscribed import prepare_untranscribed
from asr_core.features.augment import Augmentation, SpecAugmentConfig
from asr_core.features.noise import NoiseMixer
from asr_core.storage.lines import read_lines

__all__ = [
    "Augmentation",
    "Batch",
    "DataConfig",
    "Listing",
    "Manifest",
    "NoiseMixer",
    "SpecAugmentConfig",
    "TrainingData",
    "TwoViews",
    "Utterance",
    "download_folder",
    "fetch_archive",
    "find_overlap",
    "for_two_views",
    "missing_corpus",
    "prepare_set",
    "prepare_training",
    "prepare_untranscribed",
    "read_lines",
    "warn_of_characters",
    "warn_of_overlap",
]
