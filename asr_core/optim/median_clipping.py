"""ScaledAdam's gradient clipping, to a multiple of the median of the recent norms."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HISTORY = 100
_FIRST_MEDIANS = {10: 4, 20: 10, 40: 20}  # after so many norms, the one of this rank
_NOT_FINITE = 1e300  # This stands for such a norm, since a checkpoint holds finite numbers alone.
_FIRST_MARGIN = 2.0  # A median of few norms is unreliable, so more is allowed above it.


class MedianClipping:
    """The norms of a parameter group's gradients, and their median.

    Each of the group's parameters holds a copy of the `state`, so that it outlasts any change of
    the groups or the shards. It is the number of steps, the median, and a ring of norms.

    Args:
        copies: (parameters, the length of a state). The one that has had the most steps is taken.
    """

    def __init__(self, copies: NDArray[np.float64]) -> None:
        self._numbers = copies[copies[:, 0].argmax()]
        self.state = torch.from_numpy(self._numbers)

    @staticmethod
    def empty_state() -> Tensor:
        """Return the state before the first step."""
        return torch.zeros(2 + _HISTORY, dtype=torch.float64)

    def advance(self, norm: float, scale: float | None) -> float:
        """Record a step's `norm`, and return the factor that clips it to `scale` medians."""
        numbers = self._numbers
        count = int(numbers[0])  # The first step's norm is not counted.
        numbers[0] += 1
        norms = numbers[2:]
        norms[(count - 1) % _HISTORY] = norm if math.isfinite(norm) else _NOT_FINITE
        median = None
        if count in _FIRST_MEDIANS:
            median = _FIRST_MARGIN * np.sort(norms[:count])[_FIRST_MEDIANS[count]]
        elif count and count % _HISTORY == 0:
            median = np.sort(norms)[_HISTORY // 2]
        if median is not None and median >= _NOT_FINITE:
            raise FloatingPointError("Most of ScaledAdam's recent gradients were not finite.")
        if median is not None:
            numbers[1] = median
        if not math.isfinite(norm):
            return 0.0
        # A median of 0 is that of a frozen group, which must be able to thaw.
        bound = float(numbers[1]) * (scale or 0)
        return bound / norm if 0 < bound < norm else 1.0
