"""Dropout masks as a hash of a key for each row and one for each column. None is ever stored."""

from typing import NamedTuple

import torch
from torch import Tensor

FIRST_FACTOR = 0x7FEB352D
SECOND_FACTOR = 0x2C1B3C6D
HEAD_STEP = 0x1B873593  # what each head of an attention adds to its rows' keys
KEEP_ALL = -(1 << 31)


class Mask(NamedTuple):
    """A dropout mask, given by its keys and a threshold. All three are int32."""

    rows: Tensor  # (rows,)
    columns: Tensor  # (columns,), or more
    threshold: Tensor  # (), the lowest hash of an element that is kept

    def factors(self, width: int) -> Tensor:
        """Return (rows, `width`) factors: 0 for a dropped element, and else 1 / (1 - rate)."""
        hashes = hash_pairs(self.rows, self.columns[:width])
        return torch.where(hashes >= self.threshold, 1 / (0.5 - self.threshold * 2.0**-32), 0.0)


def hash_pairs(rows: Tensor, columns: Tensor) -> Tensor:
    """Return a random int32 for each pair of the keys of `rows` and `columns`, as a matrix."""
    hashes = (rows[:, None] ^ columns) * FIRST_FACTOR
    return (hashes ^ ((hashes >> 15) & 0x1FFFF)) * SECOND_FACTOR


def threshold_for(rate: float) -> int:
    """Return the threshold at which a mask drops the fraction `rate` of its elements."""
    return KEEP_ALL + min(int(rate * 2**32), 2**32 - 256)
