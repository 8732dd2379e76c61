"""What the modules know of the frames that they are given."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from asr_core.layers import Chunks
from asr_core.layers.streaming import Step
from asr_core.models.zipformer.draws import Draws, Ramp

_HIDDEN = -1e4  # This is added to the score of a key that may not be seen. It fits into fp16.


class Named(nn.Module):
    """A module that draws under its own `name`, which the model gives it."""

    name = ""


@dataclass(frozen=True)
class Frames:
    """The layout of a padded batch at one frame rate. Its masks are made once, for all layers.

    Attributes:
        lengths: (batch,), on the device.
        time: The padded length.
        draws: The draws of a training pass, or else None.
        chunks: The limits of attention in these frames, or None for the whole utterance.
        step: In a stream, the caches.
        before: In a stream, the number of earlier frames, as (batch,).
    """

    lengths: Tensor
    time: int
    draws: Draws | None
    chunks: Chunks | None = None
    step: Step | None = None
    before: Tensor | None = None

    def downsampled(self, factor: int) -> "Frames":
        """Return the layout in which each `factor` frames have become one."""
        chunks = self.chunks and Chunks(self.chunks.size // factor, self.chunks.left // factor)
        before = None if self.before is None else self.before // factor
        lengths = (self.lengths + factor - 1) // factor
        time = (self.time + factor - 1) // factor
        return Frames(lengths, time, self.draws, chunks, self.step, before)

    @property
    def past(self) -> int:
        """The number of cached frames that attention gets before these."""
        return self.chunks.left if self.step and self.chunks else 0

    def with_past(self, kind: str, x: Tensor) -> Tensor:
        """Put a stream's cached frames of that `kind` before `x` (batch, time, channels)."""
        return self.step.with_past(kind, x, self.past) if self.step else x

    def keep(self, name: str, rate: Ramp, width: int = 1) -> Tensor | None:
        """Return `Draws.keep` in training, and else None."""
        return self.draws.keep(name, rate, width) if self.draws else None

    def channel_dropout(self, name: str, like: Tensor) -> Tensor | None:
        """Return `Draws.channel_dropout` in training, and else None."""
        return self.draws.channel_dropout(name, like) if self.draws else None

    @cached_property
    def numbers(self) -> Tensor:
        """The number of each frame, as (time,)."""
        return torch.arange(self.time, device=self.lengths.device)

    @cached_property
    def valid(self) -> Tensor:
        """(batch, time, 1), with 1 for an utterance's own frames and 0 for its padding."""
        return (self.numbers < self.lengths[:, None])[:, :, None].float()

    @cached_property
    def score_bias(self) -> Tensor:
        """(batch, 1, queries or 1, keys), with 0 where attention may look."""
        keys = torch.arange(-self.past, self.time, device=self.lengths.device)
        is_hidden = (keys >= self.lengths[:, None])[:, None]
        if self.before is not None:
            is_hidden = is_hidden | (keys < -self.before[:, None])[:, None]
        elif self.chunks:
            is_hidden = is_hidden | self.chunks.attention_mask(self.time, keys.device)
        return is_hidden[:, None] * _HIDDEN

    @cached_property
    def chunk_places(self) -> tuple[Tensor, Tensor]:
        """The frames' distances from their chunks' starts, (time,), and ends, (batch, time).

        The chunk of an utterance that is shorter than one, or that has none, ends where it does.
        """
        if not self.chunks:
            return self.numbers, self.lengths[:, None] - self.numbers
        whole = self.lengths if self.before is None else self.before + self.lengths
        from_start = self.numbers % self.chunks.size
        return from_start, whole.clamp(max=self.chunks.size)[:, None] - from_start
