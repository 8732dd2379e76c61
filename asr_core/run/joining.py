"""Making this process one rank of a job."""

from contextlib import ExitStack, closing

from asr_core.distributed.group import DistributedConfig, Group
from asr_core.optim.precision import without_cudnn_attention
from asr_core.run.memory import Memory, MemoryConfig, set_library_defaults


def join(
    stack: ExitStack, distributed: DistributedConfig, device: str, limits: MemoryConfig
) -> tuple[Group, Memory]:
    """Meet the other ranks. Closing `stack` leaves them, and puts the process back as it was."""
    set_library_defaults()
    group = Group(distributed, device)
    memory = Memory(group.device, limits.limit_for(group.rank, group.size))
    stack.push(lambda kind, error, trace: group.close(has_failed=error is not None))
    group.connect()
    stack.enter_context(closing(memory))
    stack.enter_context(without_cudnn_attention())
    return group, memory
