"""Broadcasting many tensors in few transfers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET_ELEMENTS = 1 << 24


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
        groups = []
        self._large: list[tuple[int, Tensor]] = []  # These fill a transfer by themselves.
        for owner in sorted(set(owners)):
            own = [x for x, rank in zip(tensors, owners, strict=True) if rank == owner]
            self._large += [(owner, x) for x in own if x.numel() > _BUCKET_ELEMENTS]
            small = [x for x in own if x.numel() <= _BUCKET_ELEMENTS]
            groups += [(owner, group) for group in _fill_buckets(small)]
        sizes = [sum(x.numel() for x in group) for _, group in groups]
        buffer = tensors[0].detach().new_empty(max(sizes, default=0))
        self._buckets = [
            _Bucket(owner, group, buffer[:size], _lay_out(group, buffer))
            for (owner, group), size in zip(groups, sizes, strict=True)
        ]

    @torch.no_grad()
    def broadcast_(self, rank: int) -> None:
        """Send the tensors of this `rank`, and overwrite all others. Every rank must call this."""
        for bucket in self._buckets:
            if bucket.owner == rank:
                torch._foreach_copy_(bucket.views, bucket.tensors)
            dist.broadcast(bucket.packed, bucket.owner)
            if bucket.owner != rank:
                torch._foreach_copy_(bucket.tensors, bucket.views)
        for owner, tensor in self._large:
            dist.broadcast(tensor.detach().as_strided((tensor.numel(),), (1,)), owner)


def _fill_buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    group: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if size + tensor.numel() > _BUCKET_ELEMENTS:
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
