"""What an encoder returns."""

from typing import NamedTuple

from torch import Tensor


class Encoding(NamedTuple):
    """The output of an encoder with a CTC head, for a padded batch."""

    log_probs: Tensor  # (batch, frames, vocabulary), for CTC
    lengths: Tensor  # (batch,), on the CPU
    hidden: Tensor  # (batch, frames, dim), for an attention decoder or a transducer
