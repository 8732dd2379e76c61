"""The schedules and the randomness of a training pass. Neither has any state.

What is drawn for a whole update follows from the seed, the step and the name of the module that
asks. What is drawn for an utterance also follows from its own features. So no draw depends on the
micro-batch or the rank, and activation checkpointing repeats each.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_core.kernels.masks import hash_pairs, threshold_for
from asr_core.seeds import derive_seed, splitmix64

Ramp = float | Mapping[Any, float]
"""A constant, or values by icefall's batch count, with straight lines between them."""

WARMUP_COUNT = 4000
_POOL = 1 << 13  # the random numbers of each utterance, of which each draw takes a stretch
_SAMPLE = 256  # the features of an utterance that its draws follow from
_MAX_RATE = 0.9


class Draws:
    """The schedules and the draws of one pass.

    Args:
        seed: The run's seed.
        step: The update's number.
        count: icefall's batch count at that step.
        loss_scale: The factor on the loss in the backward pass.
    """

    def __init__(self, seed: int, step: int, count: float, loss_scale: float) -> None:
        self._seed = derive_seed(seed, step)
        self._count = count
        self.loss_scale = loss_scale
        self._dropout = 0.0

    def start_dropping(self, dropout: float, features: Tensor, lengths: Tensor) -> None:
        """Turn on dropout and the skipping of modules, which are off until then.

        Args:
            dropout: The value of model.dropout, above 0.
            features: The micro-batch, as (batch, time, bins).
            lengths: (batch,), on the same device.
        """
        self._dropout = dropout
        self._device = features.device
        self._utterances = self._fingerprint(features, lengths)
        self._pool = hash_pairs(self._utterances, self._keys("pool", 0, _POOL))

    def value(self, ramp: Ramp) -> float:
        """Return the value of `ramp` in this update."""
        if isinstance(ramp, Mapping):
            return float(np.interp(self._count, list(ramp), list(ramp.values())))
        return ramp

    def happens(self, name: str, chance: Ramp) -> bool:
        """Decide the event `name`, which has the given `chance`."""
        return derive_seed(self._seed, name) < self.value(chance) * 2**63

    def skips(self, name: str, rate: Ramp) -> bool:
        """Decide whether the whole update does without `name`, as it does at the given `rate`."""
        return bool(self._dropout) and self.happens(name, rate)

    def keep(self, name: str, rate: Ramp, width: int = 1) -> Tensor | None:
        """Draw what each utterance keeps of `name`, as (batch, 1, `width`) of true and false.

        The result is None where the `rate` of false is 0.
        """
        share = self.value(rate)
        if not (self._dropout and share):
            return None
        if width > _POOL // 2:
            numbers = hash_pairs(self._utterances, self._keys(name, 0, width))
        else:
            numbers = self._pool.narrow(1, derive_seed(self._seed, name) % (_POOL - width), width)
        return (numbers >= threshold_for(share))[:, None]

    def channel_dropout(self, name: str, like: Tensor) -> Tensor | None:
        """Return the factors that drop channels of `like` for whole utterances, or None."""
        rate = min(_MAX_RATE, self._dropout * self.value({0: 3.0, 20_000: 1.0}))
        keep = self.keep(name, rate, like.size(-1))
        return None if keep is None else keep / (1 - rate)

    def drop_elements(self, name: str, x: Tensor) -> Tensor:
        """Apply plain dropout to `x` (batch, time, channels)."""
        if not self._dropout:
            return x
        frames = hash_pairs(self._utterances, self._keys(f"{name}.frames", 0, x.size(1)))
        return self._drop(name, x.flatten(0, 1), frames.flatten(), self._dropout).view_as(x)

    def drop_offsets(self, name: str, codes: Tensor, first: int, rate: float) -> Tensor:
        """Apply dropout at `rate` to the `codes` of the offsets from `first` on, for all alike."""
        if not self._dropout:
            return codes
        return self._drop(name, codes, self._keys(f"{name}.offsets", first, len(codes)), rate)

    def _drop(self, name: str, x: Tensor, rows: Tensor, rate: float) -> Tensor:
        keep = hash_pairs(rows, self._keys(name, 0, x.size(1))) >= threshold_for(rate)
        return x * keep / (1 - rate)

    def _keys(self, name: str, first: int, count: int) -> Tensor:
        """Return a random int32 for each of `count` numbers from `first` on."""
        numbers = np.arange(first, first + count).astype(np.uint64)
        keys = splitmix64(np.uint64(derive_seed(self._seed, name)), numbers).astype(np.int32)
        return torch.from_numpy(keys).to(self._device, non_blocking=True)

    def _fingerprint(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Return an int32 for each utterance, which also tells two masked views of it apart.

        It hashes a sample of the features as whole numbers. Their bits would not do, since whatever
        is computed on a padded batch, such as the mean that fills a mask, is rounded with it.
        """
        numbers = torch.arange(_SAMPLE, device=features.device)
        frames = lengths[:, None] * numbers // _SAMPLE
        bins = features.size(2)
        sample = features.detach().flatten(1).gather(1, frames * bins + numbers % bins)
        keys = self._keys("sample", 0, _SAMPLE)
        return (lengths + (sample.round().long() * keys).sum(1)).to(torch.int32)
