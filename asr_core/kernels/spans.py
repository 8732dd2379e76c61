"""Where the utterances lie in an array of rows, said in tensors whose shapes never change."""

import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TILE = 64


class Spans(NamedTuple):
    """All int32. There is always a last utterance of no rows, which the unused tiles belong to."""

    first: Tensor  # (utterances,), each one's first row
    lengths: Tensor  # (utterances,)
    tile_owner: Tensor  # (tiles,), for each piece of up to TILE rows its utterance
    tile_place: Tensor  # (tiles,), and where in that it begins
    owner: Tensor  # (rows,), each row's utterance, or -1
    place: Tensor  # (rows,), its number within that

    def padded(self, x: Tensor) -> Tensor:
        """(rows, ...) -> (batch, longest, ...), padded with whatever rows follow.

        It is for the plain functions, as it would make a GPU wait.
        """
        places = torch.arange(int(self.lengths.max()), device=x.device)
        rows = self.first[: int(self.owner.max()) + 1, None] + places
        return x.index_select(0, rows.flatten().clamp(max=len(x) - 1)).unflatten(0, rows.shape)

    def packed(self, x: Tensor) -> Tensor:
        """The reverse, with zeros outside the utterances."""
        is_void = self.owner < 0
        rows = (self.owner * x.size(1) + self.place).masked_fill(is_void, 0)
        return x.flatten(0, 1).index_select(0, rows).masked_fill(is_void[:, None], 0)


def describe(slots: np.ndarray, lengths: np.ndarray, rows: int, most: int) -> list[np.ndarray]:
    """The `Spans` of up to `most` utterances, each using the first `lengths` of its `slots`."""
    first, owner, place = _laid_out(slots)
    _, tile_owner, tile_number = _laid_out(-(-lengths // TILE))
    tiles = rows // TILE + most
    return [
        _filled(first, most + 1),
        _filled(lengths, most + 1),
        _filled(tile_owner, tiles, most),
        _filled(TILE * tile_number, tiles),
        _filled(np.where(place < lengths[owner], owner, -1), rows, -1),
        _filled(place, rows),
    ]


def takes_kernels(x: Tensor) -> bool:
    """Triton's interpreter runs them on a CPU too, slowly."""
    return x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"


def _laid_out(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    first, owner = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    return first, owner, np.arange(len(owner)) - first[owner]


def _filled(values: np.ndarray, size: int, rest: int = 0) -> np.ndarray:
    filled = np.full(size, rest, np.int32)
    filled[: len(values)] = values
    return filled
