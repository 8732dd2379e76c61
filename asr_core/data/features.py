"""A model's input, computed on the fly: log-mel features, or the samples themselves."""

from dataclasses import dataclass

import torch
from lhotse import Fbank, FbankConfig, Features
from torch import Tensor
from torch.nn import functional as F

from asr_core.audio import Samples
from asr_core.errors import require, require_choice

FRAMES_PER_SECOND = 100


@dataclass
class FeatureConfig:
    sampling_rate: int = 16_000
    num_bins: int = 80
    normalize: str = "none"
    kind: str = "fbank"

    def __post_init__(self) -> None:
        rate, bins = self.sampling_rate, self.num_bins
        usable = rate >= 4000 and rate % FRAMES_PER_SECOND == 0
        require(usable, "features.sampling_rate", rate, "a multiple of 100, from 4000 up")
        require(7 <= bins <= 256, "features.num_bins", bins, "from 7 to 256")
        require_choice("features.normalize", self.normalize, ("none", "utterance"))
        require_choice("features.kind", self.kind, ("fbank", "waveform"))

    def shape(self, seconds: float) -> tuple[int, int]:
        """The (time, bins) of so much audio."""
        if self.kind == "waveform":
            return max(1, round(seconds * self.sampling_rate)), 1
        return max(1, round(seconds * FRAMES_PER_SECOND)), self.num_bins


class FeatureExtractor:
    def __init__(self, config: FeatureConfig) -> None:
        self.config = config
        self.least_samples = config.sampling_rate // 20
        self.fbank = Fbank(FbankConfig(config.sampling_rate, num_filters=config.num_bins)).extractor

    def __call__(self, samples: Samples) -> Tensor:
        """(samples,) -> (time, bins)."""
        audio = F.pad(torch.from_numpy(samples), (0, max(0, self.least_samples - len(samples))))
        if self.config.kind == "waveform":
            return self.normalized(audio[:, None])
        return self.normalized(self.fbank(audio[None])[0])

    def unlike(self, stored: Features) -> str | None:
        """How stored features differ from these, as far as their record shows."""
        form, config = "{} of {} bins, every {:g} s, from {} Hz", self.config
        ours = form.format(
            config.kind, config.num_bins, 1 / FRAMES_PER_SECOND, config.sampling_rate
        )
        kind = "fbank" if "fbank" in stored.type else stored.type
        theirs = form.format(kind, stored.num_features, stored.frame_shift, stored.sampling_rate)
        return None if ours == theirs else f"its stored features are {theirs}, not {ours}"

    def normalized(self, features: Tensor) -> Tensor:
        if self.config.normalize == "utterance":
            features = features - features.mean(dim=0)
            features = features / features.std().clamp(min=1e-3)
        return features
