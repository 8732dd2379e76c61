"""A model's input: feature extraction and augmentation."""

from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import FeatureExtractor

__all__ = ["FeatureConfig", "FeatureExtractor"]
