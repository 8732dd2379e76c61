"""The `features` settings."""

from dataclasses import dataclass

from asr_core.errors import require, require_choice

FRAMES_PER_SECOND = 100  # of log-mel features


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
