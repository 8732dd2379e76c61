"""Which tokens may come next: text, the end, and timestamps in pairs that never go back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asr_core.models.whisper.codec import WhisperCodec

_MAX_FIRST_FRAMES = 50  # The first timestamp is within the first second.


class TokenRules:
    """The rules of a transcript's form.

    Args:
        codec: The model's tokens.
        generation: The model's settings of generation, which name the text to suppress.
        size: The number of the model's outputs.
        device: The model's device.
    """

    def __init__(
        self, codec: WhisperCodec, generation: dict[str, Any], size: int, device: torch.device
    ) -> None:
        self._codec = codec
        never = torch.zeros(size, dtype=torch.bool)
        never[codec.end + 1 : codec.first_time] = True
        never[generation["suppress_tokens"]] = True
        not_first = never.clone()
        not_first[generation["begin_suppress_tokens"]] = True
        self._never = never.to(device)
        self._not_first = not_first.to(device)
        self._ids = torch.arange(size, device=device)

    def apply(self, logits: Tensor, histories: Sequence[Sequence[int]], timestamps: bool) -> Tensor:
        """Return the log probabilities of the allowed tokens, as (hypotheses, tokens).

        Args:
            logits: The model's, in the same shape.
            histories: Each hypothesis's tokens after its prompt. All have the same length.
            timestamps: Whether the transcript has timestamps.
        """
        first_time = self._codec.first_time
        logits = logits.masked_fill(self._never if histories[0] else self._not_first, -math.inf)
        if not timestamps:
            logits[:, first_time:] = -math.inf
            return logits.log_softmax(1)
        ranges = torch.tensor([self._allowed_ranges(each) for each in histories])
        lowest, earliest, latest = ranges.to(logits.device, non_blocking=True).T[:, :, None]
        is_time = (earliest <= self._ids) & (self._ids <= latest)
        is_text = (lowest <= self._ids) & (self._ids < first_time)
        logits = logits.masked_fill(~(is_time | is_text), -math.inf)
        # A timestamp's probability is spread over its neighbours, so they count together.
        any_time = logits[:, first_time:].logsumexp(1, keepdim=True)
        prefers_time = any_time > logits[:, :first_time].amax(1, keepdim=True)
        return logits.masked_fill(prefers_time & is_text, -math.inf).log_softmax(1)

    def _allowed_ranges(self, history: Sequence[int]) -> tuple[int, int, int]:
        """Return the lowest token that may come, and the earliest and the latest timestamp."""
        first_time = self._codec.first_time
        last = len(self._ids) - 1
        if not history:
            return first_time, first_time, first_time + _MAX_FIRST_FRAMES
        latest = max(history)
        if history[-1] < first_time:  # The text goes on, or its segment closes.
            return 0, latest + 1, last
        if len(history) == 1 or history[-2] >= first_time:  # A segment has been opened.
            return 0, last + 1, last
        return self._codec.end, latest, last
