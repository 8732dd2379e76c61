"""Loaded utterances, and padded batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Example:
    id: str
    features: NDArray[np.float32]  # (time, bins)
    tokens: list[int]
    recovered_from: str | None = None  # an I/O error that went away


@dataclass(frozen=True)
class Batch:
    """A micro-batch. Lengths stay on the CPU, so reading them never waits for a GPU."""

    ids: list[str]
    features: Tensor  # (batch, time, bins), padded with zeros
    feature_lengths: Tensor  # (batch,)
    tokens: Tensor  # (batch, length), padded with blanks
    token_lengths: Tensor  # (batch,)
    step: int  # the update's number. Memory probes pass a huge one, so that all is unfrozen.


def collate(examples: Sequence[Example], device: torch.device, step: int) -> Batch:
    features = [torch.from_numpy(example.features) for example in examples]
    tokens = [torch.tensor(example.tokens, dtype=torch.int64) for example in examples]
    return Batch(
        ids=[example.id for example in examples],
        features=pad_sequence(features, batch_first=True).to(device, non_blocking=True),
        feature_lengths=torch.tensor([len(each) for each in features]),
        tokens=pad_sequence(tokens, batch_first=True).to(device, non_blocking=True),
        token_lengths=torch.tensor([len(each) for each in tokens]),
        step=step,
    )
