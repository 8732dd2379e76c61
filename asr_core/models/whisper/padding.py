"""Sampled padding: a few frames of a window's padding stand for all of it in training.

Whisper attends to its padding, so a model that is trained without it suits no stock runtime. But
the frames of the padding differ only by their positions. So one is drawn from each of a few equal
stretches, and attention weighs it by the length of its stretch.

Some frames are unlike their neighbours, and always stay: those just after the audio, and the
model's attention sinks. The sinks lie at the same positions for any input, and without them
large-v3-turbo does worse than with no padding at all.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_core.features.config import FeatureConfig
from asr_core.models.whisper import network
from asr_core.models.whisper.features import SAMPLING_RATE, STRIDE, WhisperFeatures, find_floors
from asr_core.seeds import splitmix64

_AFTER_AUDIO = 25
_SINKS = 32
_SAMPLED = 32
EXTRA_FRAMES = _AFTER_AUDIO + _SINKS + _SAMPLED


@torch.no_grad()
def find_sinks(whisper: Any) -> list[int]:
    """Return the positions in the padding to which a second of noise attends most.

    Args:
        whisper: transformers' model, on the CPU and in eval mode.
    """
    noise = np.random.RandomState(0).normal(0, 0.05, SAMPLING_RATE).astype(np.float32)
    features = WhisperFeatures(FeatureConfig(SAMPLING_RATE), whisper.config)(noise)[None]
    lengths = torch.tensor([features.size(1)])
    count = features.size(1) // STRIDE
    attention = torch.zeros(whisper.config.max_source_positions)

    def watch(layer: int, queries: Tensor, keys: Tensor) -> None:
        scores = queries[0, :, :count] @ keys[0].mT / queries.size(3) ** 0.5
        attention.add_(scores.softmax(2).mean((0, 1)))

    floors = find_floors(features, lengths)
    network.encode(whisper.model.encoder, features, lengths, floors, watch=watch)
    attention[: count + _AFTER_AUDIO] = 0
    return sorted(attention.topk(_SINKS).indices.tolist())


def sample_frames(
    lengths: Sequence[int],
    seeds: Sequence[int],
    window: int,
    sinks: Sequence[int],
    device: torch.device,
) -> network.Frames | None:
    """Choose the frames to encode for a batch, or return None if that would be all of them.

    Args:
        lengths: Each row's number of feature frames.
        seeds: A seed for each row, so that its frames do not depend on its batch.
        window: The number of encoder frames in a window.
        sinks: What `find_sinks` has returned for the model.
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
            kept = [position for position in sinks if position >= first]
            others = np.setdiff1d(np.arange(first, window), kept)
            edges = np.linspace(0, len(others), _SAMPLED + 1).astype(np.int64)
            sizes = np.diff(edges)
            draws = splitmix64(np.uint64(seed), np.arange(1, _SAMPLED + 1, dtype=np.uint64))
            sampled = others[edges[:-1] + (draws % sizes.astype(np.uint64)).astype(np.int64)]
            end = first + _SAMPLED + len(kept)
            positions[row, first:end] = [*sampled, *kept]
            bias[row, first : first + _SAMPLED] = np.log(sizes)
            bias[row, end:] = -np.inf  # These only pad the batch.
    return network.Frames(
        torch.from_numpy(positions).to(device, non_blocking=True),
        torch.from_numpy(bias[:, None, None]).to(device, non_blocking=True),
    )
