"""Building a model under the memory cap, and refusing one that does not fit."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import nn

from asr_core.distributed.group import current_rank
from asr_core.errors import Refused
from asr_core.layers.freezing import permanently_frozen
from asr_core.run.memory import MB, Memory
from asr_core.system.oom import is_out_of_memory


class Copies(NamedTuple):
    """How many tensors like each trained parameter a rank needs beside it."""

    whole: int = 0  # the gradient, and any moving average
    state: int = 0  # the optimizer's
    ranks: int = 1
    is_sharded: bool = False

    @property
    def total(self) -> float:
        return self.whole + self.state / (self.ranks if self.is_sharded else 1)

    def remedy(self, trained_mb: float, lacking_mb: float = 0.0) -> str:
        """What sharding would free, if that is as much as is `lacking_mb`."""
        freed = trained_mb * (self.total - self._replace(is_sharded=True).total)
        if freed < max(1.0, lacking_mb):
            return ""
        return f" distributed.shard_optimizer=true would free {freed:.0f} MB on each rank."


@contextmanager
def under_the_cap(
    memory: Memory, build: Callable[[], nn.Module], copies: Copies | None = None
) -> Iterator[None]:
    """Around building a model, and any `copies` of its parameters."""
    if not memory.host_is_free:
        # Building may import libraries, and under a cap OpenBLAS then retries for ever. Any error
        # will show in the real build.
        with suppress(Exception), torch.device("meta"):
            build()
    memory.apply_cap()
    baseline = memory.used_mb()
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise _too_large(memory, build, baseline, copies or Copies()) from error
        raise


def _too_large(
    memory: Memory, build: Callable[[], nn.Module], baseline: float, copies: Copies
) -> Refused:
    memory.make_room_to_report()
    with torch.device("meta"):
        model = build()
    parameters, frozen = list(model.parameters()), permanently_frozen(model)
    count, size = sum(p.numel() for p in parameters), sum(p.nbytes for p in parameters) / MB
    trained = size - sum(p.nbytes for p in frozen) / MB
    needed = size + copies.total * trained
    state = f", or {needed:.0f} MB with gradients and optimizer state" if copies.total else ""
    lacking = baseline + needed - (memory.capacity_mb or math.inf)
    return Refused(
        f"The model cannot fit on rank {current_rank()}: its {count / 1e6:.1f} M parameters take "
        f"{size:.0f} MB{state}, and {baseline:.0f} MB were in use already, of "
        f"{memory.describe_limit()}. Free or allow more memory, or choose a smaller model."
        + copies.remedy(trained, lacking)
    )
