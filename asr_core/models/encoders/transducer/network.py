"""A pretrained transducer's parts beside its encoder, as its loss and its searches use them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

State = tuple[Tensor, Tensor]  # the LSTM's, each as (layers, batch, dim)


class Frames(NamedTuple):
    """The encoder's output for a padded batch.

    Attributes:
        hidden: (batch, frames, dim), projected for the joiner.
        lengths: (batch,), the frames of each utterance, on the CPU.
    """

    hidden: Tensor
    lengths: Tensor


class Network(Protocol):
    """The prediction network and the joiner.

    Attributes:
        durations: The frames that each of the joiner's durations stands for. RNN-T has none.
        max_tokens_per_frame: After so many tokens a search must go on to the next frame.
    """

    durations: Sequence[int]
    max_tokens_per_frame: int

    def predict(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Read `tokens` (batch, length), and return (batch, length, dim) and the new state."""

    def join(self, frames: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits of the tokens and of any durations, for inputs that broadcast."""
