"""Broadcasting many tensors in few transfers."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

# The buffer takes a small share of the tensors' memory, within these bounds.
_BUCKET_SHARE = 1 / 16
_MIN_ELEMENTS = 1 << 18
_MAX_ELEMENTS = 1 << 24


class _Bucket(NamedTuple):
    owner: int
    tensors: list[Tensor]
    packed: Tensor  # the start of the buffer
    views: list[Tensor]  # the place of each tensor in `packed`


class Buckets:
    """Tensors that travel in groups, through a buffer that is allocated once.

    Args:
        tensors: Dense tensors of one type, such as a model's parameters.
        owners: The rank that sends each.
    """

    def __init__(self, tensors: Sequence[Tensor], owners: Sequence[int]) -> None:
        total = sum(x.numel() for x in tensors)
        capacity = min(_MAX_ELEMENTS, max(_MIN_ELEMENTS, int(_BUCKET_SHARE * total)))
        groups = []
        self._large: list[tuple[int, Tensor]] = []  # These fill a transfer by themselves.
        for owner in sorted(set(owners)):
            own = [x for x, rank in zip(tensors, owners, strict=True) if rank == owner]
            self._large += [(owner, x) for x in own if x.numel() > capacity]
            small = [x for x in own if x.numel() <= capacity]
            groups += [(owner, group) for group in _fill_buckets(small, capacity)]
        sizes = [sum(x.numel() for x in group) for _, group in groups]
        buffer = tensors[0].detach().new_empty(max(sizes, default=0))
        self._buckets = [
            _Bucket(owner, group, buffer[:size], _lay_out(group, buffer))
            for (owner, group), size in zip(groups, sizes, strict=True)
        ]

    @torch.no_grad()
    def exchange_(self, rank: int, broadcast: Callable[[Tensor, int], None]) -> None:
        """Send the tensors of this `rank`, and overwrite all others. Every rank must call this.

        `broadcast` overwrites a contiguous tensor with the values that it has on the given rank.
        """
        for bucket in self._buckets:
            if bucket.owner == rank:
                torch._foreach_copy_(bucket.views, bucket.tensors)
            broadcast(bucket.packed, bucket.owner)
            if bucket.owner != rank:
                torch._foreach_copy_(bucket.tensors, bucket.views)
        for owner, tensor in self._large:
            broadcast(tensor.detach().as_strided((tensor.numel(),), (1,)), owner)


def _fill_buckets(tensors: list[Tensor], capacity: int) -> Iterator[list[Tensor]]:
    group: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if size + tensor.numel() > capacity:
            yield group
            group = []
            size = 0
        group.append(tensor)
        size += tensor.numel()
    if group:
        yield group


def _lay_out(tensors: list[Tensor], buffer: Tensor) -> list[Tensor]:
    """Return views of `buffer`, end to end. With the strides of `tensors`, one copy does all."""
    starts = accumulate((x.numel() for x in tensors), initial=0)
    return [
        buffer.as_strided(x.shape, x.stride(), start)
        for x, start in zip(tensors, starts, strict=False)
    ]
