"""A stream's way from samples to the encoder's frames. Each stage holds only what it needs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_core import audio
from asr_core.audio import Samples
from asr_core.data.features import FRAMES_PER_SECOND, FeatureConfig, FeatureExtractor
from asr_core.errors import Refused
from asr_core.layers import Chunks, Encoding, SpeechModel, streaming

SUBSAMPLING, LOOKAHEAD = 4, 3  # C frames take 4 C + 3 features
_FILTER_REACH = 16  # in samples at the lower rate, which is more than the resampler's
_MOST_DIFFERENCE = 5e-3  # relative; rounding stays below it, also in TF32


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
        self._extract = _Sliding(extractor, hop, 1, -(-extractor.least_samples // hop), 1)

    def __call__(self, samples: Samples, is_last: bool) -> Tensor:
        """The new (time, bins)."""
        resampled = self._resample(samples, is_last)
        features = self._extract(samples[:0] if resampled is None else resampled, is_last)
        return torch.zeros(0, self._bins) if features is None else features


class EncoderStream:
    """Runs a model a chunk at a time, with the results of its masked pass over the whole."""

    def __init__(self, model: SpeechModel, chunks: Chunks) -> None:
        self._model, self._chunks = model, chunks
        self._device = next(model.parameters()).device
        self._step = streaming.Step(chunks.left, torch.zeros(1, dtype=torch.int64).to(self._device))
        self._held: Tensor | None = None

    @torch.no_grad()
    def __call__(self, features: Tensor, is_last: bool) -> list[Encoding]:
        """One for each chunk that these (time, bins) complete. The last may be a short one."""
        held = features if self._held is None else torch.cat([self._held, features])
        stride, encodings = SUBSAMPLING * self._chunks.size, []
        while len(held) >= (SUBSAMPLING if is_last else stride) + LOOKAHEAD:
            chunk, held = held[: stride + LOOKAHEAD].to(self._device), held[stride:]
            with streaming.stepping(step := self._step):
                encodings.append(self._model(chunk[None], torch.tensor([len(chunk)])))
            done = step.frames_before + self._chunks.size
            self._step = streaming.Step(step.left, done, dict(step.after))
        self._held = held.clone()
        return encodings


@torch.no_grad()
def check_streams(model: SpeechModel, features: FeatureConfig, chunks: Chunks) -> None:
    """An edited model may have a layer that mixes frames, and knows nothing of their past."""
    if features.kind != "fbank" or features.normalize != "none":
        raise Refused("A model cannot stream unless it has features.normalize=none.")
    time = SUBSAMPLING * (2 * chunks.size + 1) + LOOKAHEAD
    noise = 3 * torch.randn(time, features.num_bins, generator=torch.Generator().manual_seed(0)) - 6
    chunking, device = streaming.chunking_of(model), next(model.parameters()).device
    chosen, chunking.chosen = chunking.chosen, chunks
    try:
        whole = model(noise[None].to(device), torch.tensor([time])).hidden
    finally:
        chunking.chosen = chosen
    pieces = torch.cat([each.hidden for each in EncoderStream(model, chunks)(noise, True)], 1)
    if pieces.shape != whole.shape or (pieces - whole).norm() > _MOST_DIFFERENCE * whole.norm():
        raise Refused(
            "This model cannot stream: a chunk at a time it gives other results than on the whole. "
            "Only ConvSubsampling, RelativeAttention with its `chunks` and a causal "
            "ConvolutionModule may mix frames."
        )
