"""What an encoder returns."""

from typing import NamedTuple

from torch import Tensor


class Encoding(NamedTuple):
    """The output of an encoder with a CTC head, for a padded batch.

    Attributes:
        log_probs: (batch, frames, vocabulary), for CTC.
        lengths: (batch,), the frames of each utterance, on the CPU.
        hidden: (batch, frames, dim), for an attention decoder or a transducer.
    """

    log_probs: Tensor
    lengths: Tensor
    hidden: Tensor
