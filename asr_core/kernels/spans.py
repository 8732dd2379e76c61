"""Where the utterances lie in an array of rows, said in tensors whose shapes never change."""

import os
from typing import NamedTuple

import numpy as np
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

    def slices(self) -> list[slice]:
        """The rows of each utterance that has any. On a GPU this would wait."""
        pairs = zip(self.first.tolist(), self.lengths.tolist(), strict=True)
        return [slice(first, first + length) for first, length in pairs if length]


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
