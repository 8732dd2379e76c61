"""Dropout masks as a hash of a key for each row and one for each column. None is ever stored."""

from typing import NamedTuple

import torch
from torch import Tensor

FIRST_FACTOR, SECOND_FACTOR = 0x7FEB352D, 0x2C1B3C6D
HEAD_STEP = 0x1B873593  # what each head of an attention adds to its rows' keys
KEEP_ALL = -(1 << 31)


class Mask(NamedTuple):
    """All int32."""

    rows: Tensor  # (rows,)
    columns: Tensor  # (columns,), or more
    cut: Tensor  # (): an element is kept if its hash is no lower

    def factors(self, width: int) -> Tensor:
        """(rows, width): 0 where an element is dropped, and else what keeps the mean."""
        hashes = (self.rows[:, None] ^ self.columns[:width]) * FIRST_FACTOR
        hashes = (hashes ^ ((hashes >> 15) & 0x1FFFF)) * SECOND_FACTOR
        return torch.where(hashes >= self.cut, 1 / (0.5 - self.cut * 2.0**-32), 0.0)


def cut_for(rate: float) -> int:
    return KEEP_ALL + min(int(rate * 2**32), 2**32 - 256)
