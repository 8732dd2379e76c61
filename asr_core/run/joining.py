"""Making this process one rank of a job."""

from contextlib import ExitStack, closing

from asr_core.distributed.config import DistributedConfig
from asr_core.distributed.group import Group
from asr_core.optim.precision import without_cudnn_attention
from asr_core.run.memory import Memory, MemoryConfig, set_library_defaults


def join(
    stack: ExitStack, distributed: DistributedConfig, device: str, limits: MemoryConfig
) -> tuple[Group, Memory]:
    """Connect to the other ranks, and return the group and this rank's memory.

    Args:
        stack: Closing it leaves the group, and restores the settings of the process.
        distributed: The `distributed.*` settings.
        device: The `device` setting.
        limits: The `memory.*` settings. The cap is not applied yet.
    """
    set_library_defaults()
    group = Group(distributed, device)
    memory = Memory(group.device, limits.limit_for(group.rank, group.size), group.size)
    stack.push(lambda kind, error, trace: group.close(has_failed=error is not None))
    group.connect()
    stack.enter_context(closing(memory))
    stack.enter_context(without_cudnn_attention())
    return group, memory
