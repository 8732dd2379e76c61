"""Log-mel features of audio that arrives in pieces. Each stage buffers only what it needs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_core import audio
from asr_core.audio import Samples
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.features.extractor import FeatureExtractor

_FILTER_CONTEXT = 16  # in samples at the lower rate; more than the resampler's filter needs


class _SlidingWindow:
    """A stage that gives, piece by piece, what a function makes of the whole signal.

    Args:
        function: Maps a signal to its outputs. Only those near the ends of an excerpt are wrong.
        step_inputs: The number of samples in a step.
        step_outputs: The number of outputs for a step.
        left_context: The number of earlier steps that an output depends on.
        right_context: The number of later ones.
    """

    def __init__(
        self,
        function: Callable[[Samples], Any],
        step_inputs: int,
        step_outputs: int,
        left_context: int,
        right_context: int,
    ) -> None:
        self._function = function
        self._step_inputs = step_inputs
        self._step_outputs = step_outputs
        self._left_context = left_context
        self._right_context = right_context
        self._buffer = np.zeros(0, np.float32)
        self._emitted_steps = 0  # at the start of the buffer

    def __call__(self, piece: Samples, is_last: bool) -> Any:
        """Return the outputs that `piece` completes, or None if there are none."""
        signal = self._buffer = np.concatenate([self._buffer, piece])
        start = self._emitted_steps * self._step_outputs
        if is_last:
            return self._function(signal)[start:] if len(signal) else None
        ready_steps = len(signal) // self._step_inputs - self._right_context
        if ready_steps <= self._left_context:
            return None
        self._buffer = signal[(ready_steps - self._left_context) * self._step_inputs :]
        self._emitted_steps = self._left_context
        return self._function(signal)[start : ready_steps * self._step_outputs]


class FeatureStream:
    """A streaming resampler and feature extractor, which gives the features of the whole signal.

    Args:
        extractor: A log-mel extractor that does not normalise over the utterance.
        rate: The sampling rate of the audio that arrives.
    """

    def __init__(self, extractor: FeatureExtractor, rate: int) -> None:
        self._num_bins = extractor.config.num_bins
        target_rate = extractor.config.sampling_rate
        divisor = math.gcd(rate, target_rate)
        down = rate // divisor
        up = target_rate // divisor
        context = math.ceil(_FILTER_CONTEXT / min(down, up)) if rate != target_rate else 0
        resample = partial(audio.resample, rate=rate, wanted=target_rate)
        self._resample = _SlidingWindow(resample, down, up, context, context)
        hop = target_rate // FRAMES_PER_SECOND
        self._extract = _SlidingWindow(extractor, hop, 1, math.ceil(extractor.min_samples / hop), 1)

    def __call__(self, samples: Samples, is_last: bool) -> Tensor:
        """Return the (time, bins) features that `samples` complete, or the rest if `is_last`."""
        resampled = self._resample(samples, is_last)
        features = self._extract(samples[:0] if resampled is None else resampled, is_last)
        return torch.zeros(0, self._num_bins) if features is None else features
