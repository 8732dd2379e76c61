"""Making each of srun's tasks a rank, by giving it the variables that torchrun would."""

import os
import re
import zlib

from asr_core.errors import Refused

_STEP = "ASR_SLURM_STEP"
_PORTS = range(20000, 29000)  # below torchrun's default and Linux's ephemeral ports
SEPARATE_JOBS_HINT = "To run each of srun's tasks as a job of its own, export WORLD_SIZE=1."


def adopt_task() -> None:
    """Make this process a rank, if it is one of several tasks of srun and has no rank yet."""
    environment = os.environ
    # SLURM_NTASKS would not do: a batch script has it too, though it runs only once.
    size = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    has_rank = "RANK" in environment and "MASTER_ADDR" in environment
    is_shell = "SLURM_PTY_PORT" in environment  # What is typed there runs in one task alone.
    if size == 1 or has_rank or is_shell or environment.get("WORLD_SIZE") == "1":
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
    """Return the job and step of an adopted task, as in "1234.0", or "" for any other process."""
    return os.environ.get(_STEP, "")


def require_nproc_agrees(nproc: int) -> None:
    """Refuse an `nproc` that differs from both 1 and the number of srun's tasks on this node.

    Someone who starts a task for each node may expect each task to start `nproc` ranks.
    """
    if not step():
        return
    tasks = int(os.environ["LOCAL_WORLD_SIZE"])
    if nproc not in (1, tasks):
        raise Refused(
            f"distributed.nproc={nproc} does not go with srun's tasks, each of which is one rank: "
            f"this node has {tasks}. Leave it out and give srun --ntasks-per-node={nproc}, or have "
            f"srun start torchrun. {SEPARATE_JOBS_HINT}"
        )


def _first_host(nodes: str) -> str:
    """Return the first host of a node list such as "gpu[07-09,12],fat3"."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).partition(",")[0]
