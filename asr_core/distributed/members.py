"""What the ranks exchange at the rendezvous, and the check that they can form one job."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil
import torch

from asr_core.distributed import devices, slurm
from asr_core.errors import Refused


@dataclass
class Member:
    """The description that a rank gives of itself at the rendezvous."""

    machine: int
    gpu: str  # the UUID, or "" for a CPU
    command: str  # Only srun's tasks give theirs, as they may have been meant as separate jobs.
    pid: int
    created: float  # when its process was, which tells it from a namesake in another container

    @classmethod
    def describe_self(cls, machine: int, device: torch.device) -> "Member":
        """Describe this process, which runs on node number `machine` and computes on `device`."""
        command = shlex.join(sys.argv[1:]) if slurm.step() else ""
        process = psutil.Process()
        gpu = devices.get_gpu_uuid(device)
        return cls(machine, gpu, command, process.pid, process.create_time())


def find_processes(members: Sequence[Member], own_rank: int) -> dict[int, psutil.Process]:
    """Return, by rank, the processes of those other `members` that `own_rank` can see."""
    found = {}
    for rank, member in enumerate(members):
        if rank != own_rank and member.machine == members[own_rank].machine:
            with suppress(psutil.Error):
                process = psutil.Process(member.pid)
                if process.create_time() == member.created:
                    found[rank] = process
    return found


def require_one_job(members: Sequence[Member]) -> None:
    """Refuse `members` that differ in their command or kind of device, or that share a GPU."""
    first = members[0]
    gpu_owners: dict[tuple[int, str], int] = {}
    for rank, member in enumerate(members):
        if member.command != first.command:
            raise Refused(
                f"srun's tasks are the ranks of one job, but task 0 was given `{first.command}` "
                f"and task {rank} `{member.command}`. {slurm.SEPARATE_JOBS_HINT}"
            )
        if bool(member.gpu) != bool(first.gpu):
            has, lacks = (0, rank) if first.gpu else (rank, 0)
            raise Refused(
                f"Rank {has} has a GPU, and rank {lacks} has none that torch can use. Check "
                "nvidia-smi on that rank's machine, or set device=cpu."
            )
        owner = gpu_owners.setdefault((member.machine, member.gpu), rank)
        if member.gpu and owner != rank:
            raise Refused(
                f"Ranks {owner} and {rank} have the same GPU, and each needs its own. Ask for as "
                "many GPUs as tasks, or set device=cpu."
            )
