"""What the trainer and the decoder ask of a recipe's model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

PROBE_STEP = 1 << 40  # the step of memory probes: after any at which layers are unfrozen
_ATTENTION_SECONDS = 30.0  # at about this length attention takes as much as all the rest
_SECONDS_PER_CHARACTER = 0.005
_checkpoint = ContextVar[Path | None]("checkpoint", default=None)


class Encoding(NamedTuple):
    log_probs: Tensor  # (batch, frames, vocabulary), for CTC
    lengths: Tensor  # (batch,), on the CPU
    hidden: Tensor  # (batch, frames, dim), for an attention decoder or a transducer


class SpeechModel(nn.Module):
    """The defaults suit a CTC model. Another overrides what does not hold for it."""

    has_ctc = True  # whether `forward` gives an `Encoding` that CTC's searches can decode
    freeze_updates = 0  # for so many, some layers are not trained, and less memory is needed
    sampling_rate: int | None = None  # if the weights depend on it
    current_step = PROBE_STEP  # as last given to `set_step`

    def forward(self, features: Tensor, lengths: Tensor) -> Any:
        """Encode padded `features` (batch, time, bins) of the given `lengths` (batch,)."""
        raise NotImplementedError

    def output_lengths(self, lengths: Tensor) -> Tensor:
        """The number of encoder frames that each number of feature frames gives."""
        return lengths

    def frames_needed(self, token_lengths: Tensor, repeats: Tensor) -> Tensor:
        """The fewest encoder frames for each transcript. An utterance with fewer is set aside.

        `repeats` counts the tokens that equal the one before. All three are (batch,).
        """
        if not self.has_ctc:
            return torch.ones_like(token_lengths)
        return (token_lengths + repeats).clamp(min=1)

    def utterance_cost(self, seconds: float, characters: int) -> float:
        """The memory of one utterance that is padded to this size, in any unit."""
        return attention_cost(seconds, characters)

    def token_cost(self, seconds: float, tokens: int) -> float:
        """What so many tokens add to that, in the same unit. If nothing, they are never counted."""
        return 0.0

    def set_step(self, step: int) -> None:
        """Called before each forward pass, with the `step` of its batch."""
        self.current_step = step

    def waiting_parameters(self) -> Iterable[nn.Parameter]:
        """Return those that `forward` gives no gradient for the first `freeze_updates`."""
        return ()

    def is_optional(self, name: str) -> bool:
        """Whether a checkpoint to fine-tune from may lack that tensor, or have it in addition."""
        return False

    def attachments(self) -> dict[str, bytes]:
        """Files for each checkpoint, which `saved_file` gives back when the model is rebuilt."""
        return {}


def attention_cost(seconds: float, characters: int) -> float:
    """In about seconds of short audio. Only ratios matter, since the limits are learned."""
    length = seconds + _SECONDS_PER_CHARACTER * characters
    return length * (1 + length / _ATTENTION_SECONDS)


@contextmanager
def building_for(checkpoint: Path | None) -> Iterator[None]:
    """Around building a model whose weights will come from that folder, or file of fairseq's."""
    token = _checkpoint.set(checkpoint)
    try:
        yield
    finally:
        _checkpoint.reset(token)


def being_built_for() -> Path | None:
    return _checkpoint.get()


def saved_file(name: str) -> bytes | None:
    folder = _checkpoint.get()
    return (folder / name).read_bytes() if folder and (folder / name).exists() else None
