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


class ParameterCopies(NamedTuple):
    """The number of tensors like each trained parameter that a rank needs beside it."""

    replicated: int = 0  # the gradient, and any moving average
    state: int = 0  # the optimizer's moments
    ranks: int = 1
    is_sharded: bool = False

    @property
    def total(self) -> float:
        """The number of copies on one rank, which is a fraction if the state is sharded."""
        return self.replicated + self.state / (self.ranks if self.is_sharded else 1)

    def remedy(self, trained_mb: float, lacking_mb: float = 0.0) -> str:
        """Return a sentence on what sharding would free, or "" if that is less than `lacking_mb`.

        `trained_mb` is the size of the trained parameters.
        """
        freed = trained_mb * (self.total - self._replace(is_sharded=True).total)
        if freed < max(1.0, lacking_mb):
            return ""
        return f" distributed.shard_optimizer=true would free {freed:.0f} MB on each rank."


@contextmanager
def build_under_cap(
    memory: Memory, build: Callable[[], nn.Module], copies: ParameterCopies | None = None
) -> Iterator[None]:
    """Apply the memory cap, and turn an OOM in the block into a refusal with figures.

    Args:
        memory: The memory of this rank.
        build: The function that builds the model. It is called here on the meta device only.
        copies: The copies of the parameters that the block allocates too.
    """
    if not memory.host_is_uncapped:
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
            raise _explain_shortage(memory, build, baseline, copies or ParameterCopies()) from error
        raise


def _explain_shortage(
    memory: Memory, build: Callable[[], nn.Module], baseline: float, copies: ParameterCopies
) -> Refused:
    memory.lift_cap()
    with torch.device("meta"):
        model = build()
    count = sum(param.numel() for param in model.parameters())
    size = sum(param.nbytes for param in model.parameters()) / MB
    trained = size - sum(param.nbytes for param in permanently_frozen(model)) / MB
    needed = size + copies.total * trained
    state = f", or {needed:.0f} MB with gradients and optimizer state" if copies.total else ""
    lacking = baseline + needed - (memory.capacity_mb or math.inf)
    return Refused(
        f"The model cannot fit on rank {current_rank()}: its {count / 1e6:.1f} M parameters take "
        f"{size:.0f} MB{state}, and {baseline:.0f} MB were in use already, of "
        f"{memory.describe_limit()}. Free or allow more memory, or choose a smaller model."
        + copies.remedy(trained, lacking)
    )
