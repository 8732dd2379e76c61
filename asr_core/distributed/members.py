"""What each rank tells the others as they meet, and whether they can then be one job."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from asr_core.distributed import devices, slurm
from asr_core.errors import Refused


@dataclass
class Member:
    machine: int
    gpu: str
    command: str  # of srun's tasks alone, which may have been meant as separate jobs

    @classmethod
    def of_this_process(cls, machine: int, device: torch.device) -> "Member":
        command = shlex.join(sys.argv[1:]) if slurm.step() else ""
        return cls(machine, devices.identify(device), command)


def require_one_job(members: Sequence[Member]) -> None:
    first, owners = members[0], dict[tuple[int, str], int]()
    for rank, member in enumerate(members):
        if member.command != first.command:
            raise Refused(
                f"srun's tasks are the ranks of one job, but task 0 was given `{first.command}` "
                f"and task {rank} `{member.command}`. {slurm.ON_THEIR_OWN}"
            )
        if bool(member.gpu) != bool(first.gpu):
            has, lacks = (0, rank) if first.gpu else (rank, 0)
            raise Refused(
                f"Rank {has} has a GPU, and rank {lacks} has none that torch can use. Check "
                "nvidia-smi on that rank's machine, or set device=cpu."
            )
        if member.gpu and (owner := owners.setdefault((member.machine, member.gpu), rank)) != rank:
            raise Refused(
                f"Ranks {owner} and {rank} have the same GPU, and each needs its own. Ask for as "
                "many GPUs as tasks, or set device=cpu."
            )
