"""The times of tokens, by dynamic time warping over the cross-attention of some heads."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from asr_core.models.whisper import network

_MEDIAN_FRAMES = 7
# The path gives each pause to a token. So a token is trimmed to where its attention is so high.
_SHARE_OF_PEAK = 0.2


def read_attention(
    decoder: Any, heads: Sequence[Sequence[int]], hidden: Tensor, tokens: list[int], frames: int
) -> Tensor:
    """Return the cross-attention of each token, as (heads, tokens, frames) on the CPU.

    Args:
        decoder: transformers' `WhisperDecoder`.
        heads: The layer and the number of each head whose attention follows the audio.
        hidden: The encoder's output for one window, with one row.
        tokens: The decoder's input.
        frames: How many of the window's frames hold the audio of those tokens.
    """
    weights = []

    def watch(layer: int, queries: Tensor, keys: Tensor) -> None:
        for head in (head for own_layer, head in heads if own_layer == layer):
            scores = queries[0, head] @ keys[0, head, :frames].T / queries.size(3) ** 0.5
            weights.append(scores.float().softmax(1))

    network.decode(decoder, torch.tensor([tokens]).to(hidden.device), hidden, watch=watch)
    return torch.stack(weights).cpu()


def time_tokens(attention: Tensor) -> list[tuple[int, int]]:
    """Return the first frame and the number of frames of each token but the last.

    Args:
        attention: (heads, tokens, frames), from where each token was predicted. The last token is
            the end, which takes the frames after the speech.
    """
    deviation, mean = torch.std_mean(attention, 1, correction=0, keepdim=True)
    standardized = (attention - mean) / deviation.clamp(min=1e-8)
    padded = F.pad(standardized, (_MEDIAN_FRAMES // 2,) * 2, mode="replicate")
    smooth = padded.unfold(2, _MEDIAN_FRAMES, 1).median(3).values.mean(0)
    starts = find_path(-smooth.double().numpy())
    weights = attention.mean(0).numpy()
    spans = []
    for token, (start, limit) in enumerate(pairwise(starts)):
        own = weights[token, start : max(start + 1, limit)]
        strong = np.flatnonzero(own >= _SHARE_OF_PEAK * own.max())
        spans.append((start + int(strong[0]), int(strong[-1] - strong[0]) + 1))
    return spans


def find_path(costs: NDArray[np.float64]) -> list[int]:
    """Return the frame at which the cheapest monotonic path through `costs` reaches each token.

    The costs are (tokens, frames). The path goes from corner to corner, a step at a time in either
    direction or in both.
    """
    sums = costs.cumsum(1)
    totals = np.empty_like(costs)
    totals[0] = sums[0]
    for token in range(1, len(costs)):
        above = totals[token - 1]
        entering = np.minimum(above, np.concatenate([[np.inf], above[:-1]]))
        # The path enters the row at some frame, and then runs along it.
        totals[token] = sums[token] + np.minimum.accumulate(entering - sums[token] + costs[token])
    starts = [0] * len(costs)
    token = len(costs) - 1
    frame = costs.shape[1] - 1
    while token and frame:
        starts[token] = frame
        steps = ((token - 1, frame - 1), (token - 1, frame), (token, frame - 1))
        token, frame = min(steps, key=totals.__getitem__)
    starts[token] = 0
    return starts
