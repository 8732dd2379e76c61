"""Log-mel features of audio that arrives in pieces. Each stage holds only what it needs."""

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

_FILTER_REACH = 16  # in samples at the lower rate, which is more than the resampler's


class _Sliding:
    """Gives piece by piece what `function` makes of a whole signal.

    That has `outputs` for each step of `inputs`, which depend on the steps from `before` it to
    `after` it. So all but those at the edges of an excerpt are right.
    """

    def __init__(
        self, function: Callable[[Samples], Any], inputs: int, outputs: int, before: int, after: int
    ) -> None:
        self._function, self._inputs, self._outputs = function, inputs, outputs
        self._before, self._after = before, after
        self._held, self._done = np.zeros(0, np.float32), 0

    def __call__(self, piece: Samples, is_last: bool) -> Any:
        """None if there is nothing new."""
        held = self._held = np.concatenate([self._held, piece])
        start, ready = self._done * self._outputs, len(held) // self._inputs - self._after
        if is_last:
            return self._function(held)[start:] if len(held) else None
        if ready <= self._before:
            return None
        self._held, self._done = held[(ready - self._before) * self._inputs :], self._before
        return self._function(held)[start : ready * self._outputs]


class FeatureStream:
    def __init__(self, extractor: FeatureExtractor, rate: int) -> None:
        wanted, self._bins = extractor.config.sampling_rate, extractor.config.num_bins
        down, up = (each // math.gcd(rate, wanted) for each in (rate, wanted))
        reach = math.ceil(_FILTER_REACH / min(down, up)) if rate != wanted else 0
        resample = partial(audio.resample, rate=rate, wanted=wanted)
        self._resample = _Sliding(resample, down, up, reach, reach)
        hop = wanted // FRAMES_PER_SECOND
        self._extract = _Sliding(extractor, hop, 1, -(-extractor.min_samples // hop), 1)

    def __call__(self, samples: Samples, is_last: bool) -> Tensor:
        """The new (time, bins)."""
        resampled = self._resample(samples, is_last)
        features = self._extract(samples[:0] if resampled is None else resampled, is_last)
        return torch.zeros(0, self._bins) if features is None else features
