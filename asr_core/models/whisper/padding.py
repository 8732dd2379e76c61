"""Sampled padding: a few frames of a window's padding stand for all of it in training.

Whisper attends to its padding, so a model that is trained without it suits no stock runtime. But
the frames of the padding differ only by their positions. So one is drawn from each of a few equal
stretches, and attention weighs it by the length of its stretch.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from asr_core.models.whisper.features import STRIDE
from asr_core.models.whisper.network import Frames
from asr_core.seeds import splitmix64

# The frames just after the audio, and the window's last ones, are unlike the rest. They all stay.
_AFTER_AUDIO = 25
_AT_THE_END = 2
_SAMPLED = 32
EXTRA_FRAMES = _AFTER_AUDIO + _SAMPLED + _AT_THE_END


def sample_frames(
    lengths: Sequence[int], seeds: Sequence[int], window: int, device: torch.device
) -> Frames | None:
    """Choose the frames to encode for a batch, or return None if that would be all of them.

    Args:
        lengths: Each row's number of feature frames.
        seeds: A seed for each row, so that its frames do not depend on its batch.
        window: The number of encoder frames in a window.
        device: Where the result is needed.
    """
    audio_frames = [math.ceil(length / STRIDE) for length in lengths]
    if min(audio_frames) + EXTRA_FRAMES >= window:
        return None
    width = min(window, max(audio_frames) + EXTRA_FRAMES)
    positions = np.tile(np.arange(width), (len(lengths), 1))
    bias = np.zeros(positions.shape, np.float32)
    for row, (count, seed) in enumerate(zip(audio_frames, seeds, strict=True)):
        if count + EXTRA_FRAMES < window:
            first = count + _AFTER_AUDIO
            end = first + _SAMPLED
            edges = np.linspace(first, window - _AT_THE_END, _SAMPLED + 1).astype(np.int64)
            sizes = np.diff(edges)
            draws = splitmix64(np.uint64(seed), np.arange(1, _SAMPLED + 1, dtype=np.uint64))
            positions[row, first:end] = edges[:-1] + (draws % sizes.astype(np.uint64)).astype(int)
            positions[row, end : end + _AT_THE_END] = np.arange(window - _AT_THE_END, window)
            bias[row, first:end] = np.log(sizes)
            bias[row, end + _AT_THE_END :] = -np.inf  # These only pad the batch.
    return Frames(
        torch.from_numpy(positions).to(device, non_blocking=True),
        torch.from_numpy(bias[:, None, None]).to(device, non_blocking=True),
    )
