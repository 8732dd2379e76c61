"""Building a model under the memory cap, and refusing one that does not fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from asr_core.distributed.group import current_rank
from asr_core.errors import Refused
from asr_core.oom import is_out_of_memory
from asr_core.run.memory import MB, Memory


@contextmanager
def under_the_cap(memory: Memory, build: Callable[[], nn.Module], *, copies: int) -> Iterator[None]:
    """Around building a model, and `copies` - 1 tensors like each of its parameters."""
    memory.apply_cap()
    baseline = memory.used_mb()
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise _too_large(memory, build, baseline, copies) from error
        raise


def _too_large(
    memory: Memory, build: Callable[[], nn.Module], baseline: float, copies: int
) -> Refused:
    memory.make_room_to_report()
    with torch.device("meta"):
        parameters = list(build().parameters())
    count, size = sum(p.numel() for p in parameters), sum(p.nbytes for p in parameters) / MB
    state = f", or {copies * size:.0f} MB with gradients and optimizer state" if copies > 1 else ""
    return Refused(
        f"The model cannot fit on rank {current_rank()}: its {count / 1e6:.1f} M parameters take "
        f"{size:.0f} MB{state}, and {baseline:.0f} MB were in use already, of "
        f"{memory.describe_limit()}. Free or allow more memory, or choose a smaller model."
    )
