"""The `features` settings."""

from dataclasses import dataclass

from asr_core.errors import require, require_choice

FRAMES_PER_SECOND = 100  # of log-mel features


@dataclass
class FeatureConfig:
    """The model's input, which is computed on the fly.

    Attributes:
        sampling_rate (Hz): The rate to which all audio is resampled.
        num_bins (mel bins): The number of mel filters.
        normalize: `utterance` removes each bin's mean over the utterance and scales all bins to
            unit variance together, a form of CMVN. `none` leaves the features as they are.
        kind: `fbank` for log-mel features, or `waveform` for the samples themselves, which wav2vec
            2.0 takes, and from which Parakeet and w2v-BERT make features of their own.
    """

    sampling_rate: int = 16_000
    num_bins: int = 80
    normalize: str = "none"
    kind: str = "fbank"

    def __post_init__(self) -> None:
        rate = self.sampling_rate
        usable = rate >= 4000 and rate % FRAMES_PER_SECOND == 0
        require(usable, "features.sampling_rate", rate, "a multiple of 100, from 4000 up")
        require(7 <= self.num_bins <= 256, "features.num_bins", self.num_bins, "from 7 to 256")
        require_choice("features.normalize", self.normalize, ("none", "utterance"))
        require_choice("features.kind", self.kind, ("fbank", "waveform"))
