"""The positions of the utterances in packed rows, held in tensors whose shapes never change."""

import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TILE = 64


class Spans(NamedTuple):
    """The packed layout of a micro-batch, in int32 tensors.

    There is always a last utterance of no rows, to which the unused tiles belong.
    """

    first: Tensor  # (utterances,), each one's first row
    lengths: Tensor  # (utterances,)
    tile_owner: Tensor  # (tiles,), the utterance of each piece of up to TILE rows
    tile_place: Tensor  # (tiles,), the position in that utterance at which it begins
    owner: Tensor  # (rows,), each row's utterance, or -1
    place: Tensor  # (rows,), each row's position in its utterance

    def padded(self, x: Tensor) -> Tensor:
        """Unpack `x` (rows, ...) to (batch, longest, ...), padded with whatever rows follow.

        This is for the plain functions only, as it would make the host wait for a GPU.
        """
        places = torch.arange(int(self.lengths.max()), device=x.device)
        rows = self.first[: int(self.owner.max()) + 1, None] + places
        return x.index_select(0, rows.flatten().clamp(max=len(x) - 1)).unflatten(0, rows.shape)

    def packed(self, x: Tensor) -> Tensor:
        """Pack `x` (batch, longest, dim) to (rows, dim), with zeros outside the utterances."""
        is_unused = self.owner < 0
        rows = (self.owner * x.size(1) + self.place).masked_fill(is_unused, 0)
        return x.flatten(0, 1).index_select(0, rows).masked_fill(is_unused[:, None], 0)


def build_arrays(
    slots: np.ndarray, lengths: np.ndarray, rows: int, max_utterances: int
) -> list[np.ndarray]:
    """Return the fields of `Spans` as arrays.

    Args:
        slots: The rows that are reserved for each utterance.
        lengths: The rows that each uses, from the first of those on.
        rows: The rows of the whole layout.
        max_utterances: The most utterances that the layout can hold.
    """
    first, owner, place = _lay_out(slots)
    _, tile_owner, tile_number = _lay_out(-(-lengths // TILE))
    tiles = rows // TILE + max_utterances
    return [
        _pad(first, max_utterances + 1),
        _pad(lengths, max_utterances + 1),
        _pad(tile_owner, tiles, max_utterances),
        _pad(TILE * tile_number, tiles),
        _pad(np.where(place < lengths[owner], owner, -1), rows, -1),
        _pad(place, rows),
    ]


def takes_kernels(x: Tensor) -> bool:
    """True if `x` is on a GPU, or if Triton's interpreter is to run the kernels on a CPU."""
    return x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"


def _lay_out(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Put runs of `sizes` end to end. Return their starts, and each row's run and position."""
    first = np.cumsum(sizes) - sizes
    owner = np.repeat(np.arange(len(sizes)), sizes)
    return first, owner, np.arange(len(owner)) - first[owner]


def _pad(values: np.ndarray, size: int, value: int = 0) -> np.ndarray:
    padded = np.full(size, value, np.int32)
    padded[: len(values)] = values
    return padded
