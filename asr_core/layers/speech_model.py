"""What the trainer and the decoder ask of a recipe's model."""

from typing import NamedTuple

from torch import Tensor, nn


class Encoding(NamedTuple):
    log_probs: Tensor  # (batch, frames, vocabulary), for CTC
    lengths: Tensor  # (batch,), on the CPU
    hidden: Tensor  # (batch, frames, dim), for an attention decoder


class SpeechModel(nn.Module):
    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        """Encode padded `features` (batch, time, bins) of the given `lengths` (batch,)."""
        raise NotImplementedError

    def output_lengths(self, lengths: Tensor) -> Tensor:
        """The number of encoder frames that each number of feature frames gives."""
        raise NotImplementedError
