"""Counting what the host asks of a device. On a GPU each operation is a launch, and takes time."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operations(TorchDispatchMode):
    """Counts all but views. Those in `skipped` leave their `out` as it is, to save time."""

    def __init__(self, skipped=()):
        super().__init__()
        self.counts = Counter()
        self.largest_allocation = 0
        self._skipped = skipped

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = kwargs["out"] if operation in self._skipped else operation(*args, **kwargs)
        if not operation.is_view:
            self.counts[str(operation)] += 1
            if not operation._schema.is_mutable:
                sizes = (x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
                self.largest_allocation = max(self.largest_allocation, *sizes, 0)
        return result
