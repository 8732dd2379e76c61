"""Log-mel features, computed on the fly."""

from dataclasses import dataclass

import torch
from lhotse import Fbank, FbankConfig
from torch import Tensor
from torch.nn import functional as F

from asr_core.data.augment import Samples
from asr_core.errors import require, require_choice

FRAMES_PER_SECOND = 100


@dataclass
class FeatureConfig:
    sampling_rate: int = 16_000
    num_bins: int = 80
    normalize: str = "none"

    def __post_init__(self) -> None:
        rate, bins = self.sampling_rate, self.num_bins
        usable = rate >= 4000 and rate % FRAMES_PER_SECOND == 0
        require(usable, "features.sampling_rate", rate, "a multiple of 100, from 4000 up")
        require(7 <= bins <= 256, "features.num_bins", bins, "from 7 to 256")
        require_choice("features.normalize", self.normalize, ("none", "utterance"))


class FeatureExtractor:
    def __init__(self, config: FeatureConfig) -> None:
        self.config = config
        self._fbank = Fbank(FbankConfig(config.sampling_rate, num_filters=config.num_bins))

    def __call__(self, samples: Samples) -> Tensor:
        """(samples,) -> (time, bins)."""
        rate = self.config.sampling_rate
        audio = F.pad(torch.from_numpy(samples), (0, max(0, rate // 20 - len(samples))))
        features: Tensor = self._fbank.extractor(audio[None])[0]
        if self.config.normalize == "utterance":
            features = features - features.mean(dim=0)
            features = features / features.std().clamp(min=1e-3)
        return features
