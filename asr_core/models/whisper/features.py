"""Whisper's log-mel features, without the padding to 30 s, which the encoder adds."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from asr_core.features.config import FRAMES_PER_SECOND, FeatureConfig
from asr_core.features.extractor import FeatureExtractor

SAMPLING_RATE = 16_000
STRIDE = 2  # feature frames for each of the encoder's
FRAME_SECONDS = STRIDE / FRAMES_PER_SECOND
_FFT_SAMPLES = 400
_HOP_SAMPLES = SAMPLING_RATE // FRAMES_PER_SECOND
DECIBELS = 40  # in one unit of the features
_DYNAMIC_RANGE = 80 / DECIBELS
_LOWEST = -1.5  # the feature of a power of 1e-10


class WhisperFeatures(FeatureExtractor):
    """The features of transformers' extractor, up to where the padding becomes constant.

    Args:
        config: The run's `features` settings.
        model: transformers' config of the model, which gives the bins and the window.
    """

    def __init__(self, config: FeatureConfig, model: Any) -> None:
        from transformers.audio_utils import mel_filter_bank

        super().__init__(config)
        filters = mel_filter_bank(
            num_frequency_bins=_FFT_SAMPLES // 2 + 1,
            num_mel_filters=model.num_mel_bins,
            min_frequency=0.0,
            max_frequency=SAMPLING_RATE / 2,
            sampling_rate=SAMPLING_RATE,
            norm="slaney",
            mel_scale="slaney",
        )
        self._filters = torch.from_numpy(filters).float()
        self._taper = torch.hann_window(_FFT_SAMPLES)
        self._window_samples = model.max_source_positions * STRIDE * _HOP_SAMPLES

    def compute(self, audio: Tensor) -> Tensor:
        # The frames that reach beyond the end hold some of the audio, and so belong to it.
        zeros = max(0, min(_FFT_SAMPLES, self._window_samples - len(audio)))
        spectrum = torch.stft(
            F.pad(audio, (0, zeros)),
            _FFT_SAMPLES,
            _HOP_SAMPLES,
            window=self._taper,
            return_complex=True,
        )
        power = spectrum[:, :-1].abs().square().T @ self._filters
        features = (power.log10() + 4) / 4
        return features.clamp(min=_floor_below(features.max()))


def find_floors(features: Tensor, lengths: Tensor) -> Tensor:
    """Return the value that silence has in each of a batch's rows, as (batch,).

    Args:
        features: (batch, time, bins), with any padding.
        lengths: (batch,), on the same device.
    """
    is_padding = torch.arange(features.size(1), device=features.device) >= lengths[:, None]
    return _floor_below(features.amax(2).masked_fill(is_padding, -math.inf).amax(1))


def _floor_below(peak: Tensor) -> Tensor:
    return (peak - _DYNAMIC_RANGE).clamp(min=_LOWEST)
