"""Making each of srun's tasks a rank, by giving it the variables that torchrun would."""

import os
import re
import zlib

from asr_core.errors import Refused

_STEP = "ASR_SLURM_STEP"
_PORTS = range(20000, 29000)  # below torchrun's own, and below those that Linux hands out
ON_THEIR_OWN = "To run each of srun's tasks as a job of its own, export WORLD_SIZE=1."


def adopt_task() -> None:
    """If this process is one of several tasks of srun, and nothing else has given it a place."""
    environment = os.environ
    # SLURM_NTASKS would not do: a batch script has it too, though it runs only once.
    size = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    has_place = "RANK" in environment and "MASTER_ADDR" in environment
    is_shell = "SLURM_PTY_PORT" in environment  # what is typed there runs in one task alone
    if size == 1 or has_place or is_shell or environment.get("WORLD_SIZE") == "1":
        return
    environment[_STEP] = "{SLURM_JOB_ID}.{SLURM_STEP_ID}".format_map(environment)
    environment.update(
        RANK=environment["SLURM_PROCID"],
        WORLD_SIZE=str(size),
        GROUP_RANK=environment["SLURM_NODEID"],
        LOCAL_RANK=environment["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=str(len(environment["SLURM_GTIDS"].split(","))),
    )
    environment.setdefault("MASTER_ADDR", _first_host(environment["SLURM_STEP_NODELIST"]))
    environment.setdefault("MASTER_PORT", str(_PORTS[zlib.crc32(step().encode()) % len(_PORTS)]))


def step() -> str:
    """The job and step of an adopted task, as in "1234.0". Empty for any other process."""
    return os.environ.get(_STEP, "")


def require_nproc_agrees(nproc: int) -> None:
    """Someone who starts a task for each node may expect each to start `nproc` ranks."""
    if step() and nproc not in (1, tasks := int(os.environ["LOCAL_WORLD_SIZE"])):
        raise Refused(
            f"distributed.nproc={nproc} does not go with srun's tasks, each of which is one rank: "
            f"this node has {tasks}. Leave it out and give srun --ntasks-per-node={nproc}, or have "
            f"srun start torchrun. {ON_THEIR_OWN}"
        )


def _first_host(nodes: str) -> str:
    """Of a list such as "gpu[07-09,12],fat3"."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).partition(",")[0]
