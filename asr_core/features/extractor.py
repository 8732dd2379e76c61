"""A model's input, computed on the fly: log-mel features, the samples, or a family's own."""

import numpy as np
import torch
from lhotse import Fbank, FbankConfig, Features
from torch import Tensor
from torch.nn import functional as F

from asr_core.audio import Samples
from asr_core.features.config import FRAMES_PER_SECOND, FeatureConfig

# The normalised log-mel features of the pauses within an utterance, on AN4 and LibriSpeech alike.
_PAUSE_MEAN = -1.0
_PAUSE_DEVIATION = 0.3


class FeatureExtractor:
    """Turns one utterance's samples into a model's input. It runs in the loader workers.

    A model family's subclass implements `compute`.

    Args:
        config: The run's `features` settings. Audio is resampled to its `sampling_rate`, and
            its `normalize` applies to what `compute` returns.
    """

    is_spectral = True  # SpecAugment masks only such features.

    def __init__(self, config: FeatureConfig) -> None:
        self.config = config
        self.min_samples = config.sampling_rate // 20

    def compute(self, audio: Tensor) -> Tensor:
        """Return the (time, bins) features of `audio`, which has at least 50 ms of samples."""
        raise NotImplementedError

    def __call__(self, samples: Samples) -> Tensor:
        """Return the normalised (time, bins) features of `samples`, which may be of any length."""
        shortfall = max(0, self.min_samples - len(samples))
        return self.normalize(self.compute(F.pad(torch.from_numpy(samples), (0, shortfall))))

    def shape(self, seconds: float) -> tuple[int, int]:
        """Return the (time, bins) of `seconds` of audio, from which memory probes are made."""
        silence = np.zeros(round(seconds * self.config.sampling_rate), np.float32)
        time, bins = self(silence).shape
        return time, bins

    def normalize(self, features: Tensor) -> Tensor:
        """Apply `features.normalize` to one utterance's (time, bins) `features`."""
        if self.config.normalize == "utterance":
            features = features - features.mean(dim=0)
            features = features / features.std().clamp(min=1e-3)
        return features

    @property
    def amplifies_silence(self) -> bool:
        """True if normalisation makes a window without speech look as loud as speech."""
        return self.is_spectral and self.config.normalize == "utterance"

    def for_pause(self, samples: Samples) -> Tensor:
        """Return the features of `samples` that hold no speech, as they would be beside speech."""
        features = self(samples)
        if self.amplifies_silence:
            return features * _PAUSE_DEVIATION + _PAUSE_MEAN
        return features

    def stored_mismatch(self, stored: Features) -> str | None:
        """Say why a corpus's precomputed features cannot stand in for these, or return None.

        Args:
            stored: lhotse's record of the precomputed features.
        """
        return f"it has stored features, and {type(self).__name__} needs audio"


class BuiltInExtractor(FeatureExtractor):
    """An extractor that the `features` settings describe completely."""

    def stored_mismatch(self, stored: Features) -> str | None:
        form = "{} of {} bins, every {:g} s, from {} Hz"
        config = self.config
        frame_shift = 1 / FRAMES_PER_SECOND
        expected = form.format(config.kind, config.num_bins, frame_shift, config.sampling_rate)
        kind = "fbank" if "fbank" in stored.type else stored.type
        actual = form.format(kind, stored.num_features, stored.frame_shift, stored.sampling_rate)
        return None if expected == actual else f"its stored features are {actual}, not {expected}"


class LogMelExtractor(BuiltInExtractor):
    """Kaldi's log-mel filter bank, as lhotse computes it, every 10 ms."""

    def __init__(self, config: FeatureConfig) -> None:
        super().__init__(config)
        self.fbank = Fbank(FbankConfig(config.sampling_rate, num_filters=config.num_bins)).extractor

    def compute(self, audio: Tensor) -> Tensor:
        return self.fbank(audio[None])[0]

    def shape(self, seconds: float) -> tuple[int, int]:
        return max(1, round(seconds * FRAMES_PER_SECOND)), self.config.num_bins


class WaveformExtractor(BuiltInExtractor):
    """The samples themselves, as (time, 1)."""

    is_spectral = False

    def compute(self, audio: Tensor) -> Tensor:
        return audio[:, None]

    def shape(self, seconds: float) -> tuple[int, int]:
        return max(1, round(seconds * self.config.sampling_rate)), 1


def build_extractor(config: FeatureConfig) -> BuiltInExtractor:
    """Return the extractor that the `features` settings in `config` describe."""
    return WaveformExtractor(config) if config.kind == "waveform" else LogMelExtractor(config)
