"""Run `recipes/slurm.sh` under a real SLURM, both ways, through time limits and faults.

It starts its own cluster on loopback (see `cluster.py`), and trains a very small model on a
made-up corpus, with four ranks on the CPU.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from asr_core.drill.comparison import same_tensors
from asr_core.drill.jobs import Job
from asr_core.system.resources import RECIPES
from benchmarks import synthetic
from tests.slurm import cluster
from tests.slurm.cluster import run_command, wait_until

WAYS = {
    "tasks": ["--ntasks-per-node=2", "--distribution=cyclic"],
    "torchrun": ["--ntasks-per-node=1", "--export=ALL,TORCHRUN_RANKS=2"],
}
SETTINGS = """
    +exp=tiny device=cpu data.train=[train] data.dev=[dev] data.test=[] data.num_workers=0
    model.dim=32 model.heads=2 model.hidden_dim=64 model.layers=1 model.subsampling_channels=4
    train.batch_seconds=12 train.max_steps=120 train.validate_every_epochs=4
    distributed.timeout_seconds=30 distributed.join_seconds=300
"""
ENVIRONMENT = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
# The LibriSpeech recipe, slowed while a file exists, so that no job ends before its faults.
PACED = f"""\
import os, sys, time
sys.path.insert(0, {str(RECIPES / "librispeech")!r})
import train

def paced(*arguments, compute=train.compute_loss, **options):
    time.sleep(2 if os.path.exists(__file__ + ".slow") else 0)
    return compute(*arguments, **options)

train.compute_loss = paced
if __name__ == "__main__":
    train.launch(train.train, train.Config)
"""
BROKEN = "import a_package_that_is_not_installed\n"
FAILING = """\
import pathlib, sys
from asr_core.records.status import write_status
write_status(pathlib.Path(sys.argv[-1].partition("=")[2]), "failed", "As each time.")
sys.exit(1)
"""
MAX_IDLE_ATTEMPTS = 10  # the script's default


def require(holds: object, what: str) -> None:
    """Print the promise `what` with its verdict, and exit unless it `holds`."""
    print(f"{'held  ' if holds else 'FAILED'}  {what}", flush=True)
    if not holds:
        sys.exit(1)


class SlurmJob(Job):
    """A job that `sbatch` runs through `recipes/slurm.sh`. `way` is a key of `WAYS`."""

    def __init__(self, exp_dir: Path, way: str, command: list[str]) -> None:
        super().__init__(Path(command[0]), exp_dir, command[1:])
        script = [str(RECIPES / "slurm.sh"), *command, f"exp_dir={exp_dir}"]
        self.id = run_command(
            "sbatch", "--parsable", f"--output={self.output}", *WAYS[way], *script
        )

    def field(self, name: str) -> str:
        """Return the field `name` of `scontrol show job`."""
        return str(
            re.findall(rf"\b{name}=(\S+)", run_command("scontrol", "show", "job", self.id))[0]
        )

    def set_minutes(self, limit: int) -> None:
        """Change the job's time limit to `limit` minutes."""
        run_command("scontrol", "update", f"JobId={self.id}", f"TimeLimit={limit}")

    def steps(self) -> int:
        """Return the number of updates so far."""
        return len(self.metrics)

    def has_saved_last_step(self) -> bool:
        """Return whether the last update has a checkpoint."""
        return (self.exp_dir / "checkpoints" / f"step-{self.steps():08d}").exists()

    def has_ended(self) -> bool:
        """Return whether SLURM is done with the job."""
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        """Wait for `condition`, and exit with a message about `what` if the job ends first."""
        wait_until(lambda: condition() or self.has_ended(), what)
        if not condition():
            sys.exit(f"The job ended before {what}. See {self.output}.")

    def wait_for_updates(self) -> None:
        """Wait for three more updates."""
        goal = self.steps() + 3
        self.wait_for(lambda: self.steps() >= goal, f"update {goal}")

    def wait_for_requeue(self, cause: Callable[[], object]) -> None:
        """Call `cause`, and wait until the job is back in the queue."""
        before = self.field("Restarts")
        cause()
        self.wait_for(lambda: self.field("Restarts") != before, "a requeue")
        self.wait_for(lambda: self.field("JobState") == "PENDING", "its return to the queue")

    def end(self) -> tuple[str, int]:
        """Wait for the end. Return "status:signal", and how often the job was requeued."""
        wait_until(self.has_ended, "the job's end", 3600)
        return self.field("ExitCode"), int(self.field("Restarts"))

    def signal_a_rank(self, number: int) -> None:
        """Send signal `number` to the second node's first task, or to its child under torchrun."""
        table = run_command("scontrol", "listpids", f"{self.id}.0", cluster.NODES[1])
        rank = psutil.Process(int(table.splitlines()[1].split()[0]))
        if "torch.distributed.run" in rank.cmdline():
            rank = rank.children()[-1]
        rank.send_signal(number)


def check_cancelled_run(way: str, folder: Path, command: list[str]) -> None:
    """Check that `command`, launched in `way` under `folder`, saves and ends on `scancel`."""
    job = SlurmJob(folder / way, way, command)
    job.wait_for_updates()
    asked = job.field("CPUs/Task"), job.field("MinMemoryNode"), job.field("TresPerNode")
    require(asked == ("8", "128G", "gres:gpu:4"), f"{way}: it asks for {', '.join(asked)}")
    run_command("scancel", job.id)
    wait_until(lambda: not run_command("squeue", "-h"), "the cancelled job's end")
    ends = job.end()[1] == 0 and job.has_saved_last_step()
    require(ends, f"{way}: on scancel it saves step {job.steps()}, and is not requeued")


def check_interrupted_run(way: str, folder: Path, command: list[str]) -> None:
    """Check that `command`, launched in `way` under `folder`, ends exactly despite all faults."""
    slow = Path(f"{command[0]}.slow")
    slow.touch()
    check_cancelled_run(way, folder, command)
    job = SlurmJob(folder / way, way, command)
    job.wait_for_updates()
    # With this limit the warning is due, and SLURM sends it at its next round.
    job.wait_for_requeue(partial(job.set_minutes, 5 + int(job.field("RunTime").split(":")[1])))
    job.set_minutes(240)
    require(
        job.has_saved_last_step(), f"{way}: at the time limit it saves step {job.steps()}, requeues"
    )
    job.wait_for_updates()
    urgent = ["--partition=urgent", "--nodes=2", "--exclusive", f"--output={os.devnull}"]
    job.wait_for_requeue(partial(run_command, "sbatch", *urgent, "--wrap=true"))
    require(
        job.has_saved_last_step(), f"{way}: pre-empted, it saves step {job.steps()}, is requeued"
    )
    job.wait_for_updates()
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        recoveries = len(job.events("recovered"))
        if way == "tasks":
            job.wait_for_requeue(partial(job.signal_a_rank, fault))
        else:  # torchrun starts its ranks again itself
            job.signal_a_rank(fault)
        job.wait_for_updates()
        # The last checkpoint is at least three updates old, so this needs the survivors' save.
        costs = [each["updates_lost"] for each in job.events("recovered")[recoveries:]]
        require(costs == [0], f"{way}: a rank's {fault.name} costs no update")
    slow.unlink()
    code, requeues = job.end()
    require(code == "0:0", f"{way}: it finishes at step {job.steps()}, after {requeues} requeues")
    unbroken = Job(job.script, folder / "unbroken")
    same_step = job.checkpoints[-1].name == unbroken.checkpoints[-1].name
    same = same_step and same_tensors(job, unbroken)
    require(same, f"{way}: the weights are the unbroken run's, bit for bit")


def check_failing_runs(way: str, folder: Path) -> None:
    """Check that jobs which cannot succeed, launched in `way` under `folder`, are given up."""
    script = folder / "hopeless.py"
    script.write_text(BROKEN)
    for stale in ("stopped", "finished"):
        exp_dir = folder / f"{way}-stale-{stale}"
        exp_dir.mkdir()
        (exp_dir / "status.json").write_text(f'{{"status": "{stale}"}}')
        ending = SlurmJob(exp_dir, way, [str(script)]).end()
        require(ending == ("1:0", 0), f"{way}: a broken environment fails, over a stale {stale}")
    if way == "tasks":  # the script counts alike for both ways, and torchrun is slow to start
        script.write_text(FAILING)
        ending = SlurmJob(folder / "failing", way, [str(script)]).end()
        gives_up = ending == ("1:0", MAX_IDLE_ATTEMPTS - 1)
        require(gives_up, f"{way}: a run that always fails gets {MAX_IDLE_ATTEMPTS} attempts")


def write_recipe(folder: Path) -> list[str]:
    """Write a corpus and a slowed recipe to `folder`. Return its command, without `exp_dir`."""
    synthetic.write_part(folder / "corpus" / "train", np.linspace(1, 2, 40))
    synthetic.write_part(folder / "corpus" / "dev", np.linspace(1, 2, 4))
    (folder / "paced.py").write_text(PACED)
    data = [f"data.corpus_dir={folder / 'corpus'}", f"data.prepared_dir={folder / 'prepared'}"]
    return [str(folder / "paced.py"), *SETTINGS.split(), *data]


def main() -> None:
    """Start the cluster, and run all checks."""
    parser = argparse.ArgumentParser("python -m tests.slurm", description=__doc__)
    parser.add_argument("--dir", type=Path, required=True, help="a new folder with a short path")
    parser.add_argument("--way", choices=WAYS, help="by default both")
    arguments = parser.parse_args()
    folder = arguments.dir.resolve()
    if folder.exists():
        parser.error(f"{folder} exists. Give --dir a new folder.")
    os.environ.update(ENVIRONMENT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemons are ended
    with ExitStack() as stack:
        cluster.start(stack, folder / "cluster")
        print(run_command("sinfo", "--version"), flush=True)
        command = write_recipe(folder)
        with (folder / "unbroken.txt").open("w") as log:
            unbroken = [*command, "distributed.nproc=4", f"exp_dir={folder / 'unbroken'}"]
            alone = ["srun", "--ntasks=1", sys.executable, *unbroken]
            code = subprocess.call(alone, stdout=log, stderr=log)
        require(code == 0, "the unbroken run finishes, as one task with distributed.nproc=4")
        for way in [arguments.way] if arguments.way else WAYS:
            check_interrupted_run(way, folder, command)
            check_failing_runs(way, folder)


if __name__ == "__main__":
    main()
