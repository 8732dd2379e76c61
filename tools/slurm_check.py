"""Run `recipes/slurm.sh` under a real SLURM, both ways, through time limits and faults.

It starts its own cluster on loopback (see `slurm_cluster.py`), and trains a very small model on a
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
import slurm_cluster
from safetensors.numpy import load_file
from slurm_cluster import ask, wait_until

from asr_core.system.resources import RECIPES

import made_up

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
ENVIRONMENT = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "LINGER_SECONDS": "30"}
ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
# The LibriSpeech recipe, slowed while a file exists, so that no job ends before its faults.
PACED = f"""\
import os, sys, time
sys.path.insert(0, {str(RECIPES / "librispeech")!r})
import train

def paced(*arguments, compute=train.compute_loss):
    time.sleep(2 if os.path.exists(__file__ + ".slow") else 0)
    return compute(*arguments)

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
MOST_IDLE = 10  # the script's default


def require(holds: object, what: str) -> None:
    print(f"{'held  ' if holds else 'FAILED'}  {what}", flush=True)
    if not holds:
        sys.exit(1)


class Job:
    def __init__(self, exp_dir: Path, way: str, command: list[str]) -> None:
        self.exp_dir, self._output = exp_dir, exp_dir.with_name(f"{exp_dir.name}.txt")
        script = [str(RECIPES / "slurm.sh"), *command, f"exp_dir={exp_dir}"]
        self.id = ask("sbatch", "--parsable", f"--output={self._output}", *WAYS[way], *script)

    def field(self, name: str) -> str:
        return str(re.findall(rf"\b{name}=(\S+)", ask("scontrol", "show", "job", self.id))[0])

    def set_minutes(self, limit: int) -> None:
        ask("scontrol", "update", f"JobId={self.id}", f"TimeLimit={limit}")

    def steps(self) -> int:
        path = self.exp_dir / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def has_saved_all(self) -> bool:
        return (self.exp_dir / "checkpoints" / f"step-{self.steps():08d}").exists()

    def has_ended(self) -> bool:
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        wait_until(lambda: condition() or self.has_ended(), what)
        if not condition():
            sys.exit(f"The job ended before {what}. See {self._output}.")

    def wait_for_updates(self) -> None:
        goal = self.steps() + 3
        self.wait_for(lambda: self.steps() >= goal, f"update {goal}")

    def wait_for_requeue(self, cause: Callable[[], object]) -> None:
        before = self.field("Restarts")
        cause()
        self.wait_for(lambda: self.field("Restarts") != before, "a requeue")
        self.wait_for(lambda: self.field("JobState") == "PENDING", "its return to the queue")

    def end(self) -> tuple[str, int]:
        """Its exit status and signal, and how often it was requeued."""
        wait_until(self.has_ended, "the job's end", 3600)
        return self.field("ExitCode"), int(self.field("Restarts"))

    def signal_a_rank(self, number: int) -> None:
        """On the second node: its first task, or a child of that if the task is torchrun."""
        table = ask("scontrol", "listpids", f"{self.id}.0", slurm_cluster.NODES[1])
        rank = psutil.Process(int(table.splitlines()[1].split()[0]))
        if "torch.distributed.run" in rank.cmdline():
            rank = rank.children()[-1]
        rank.send_signal(number)


def weights(exp_dir: Path) -> dict[str, bytes]:
    newest = max(exp_dir.glob("checkpoints/step-" + "?" * 8))
    tensors = load_file(newest / "model.safetensors")
    return {f"{newest.name}/{name}": each.tobytes() for name, each in tensors.items()}


def check_cancelled_run(way: str, folder: Path, command: list[str]) -> None:
    job = Job(folder / way, way, command)
    job.wait_for_updates()
    asked = job.field("CPUs/Task"), job.field("MinMemoryNode"), job.field("TresPerNode")
    require(asked == ("8", "128G", "gres:gpu:4"), f"{way}: it asks for {', '.join(asked)}")
    ask("scancel", job.id)
    wait_until(lambda: not ask("squeue", "-h"), "the cancelled job's end")
    ends = job.end()[1] == 0 and job.has_saved_all()
    require(ends, f"{way}: on scancel it saves step {job.steps()}, and is not requeued")


def check_hard_run(way: str, folder: Path, command: list[str]) -> None:
    (slow := Path(f"{command[0]}.slow")).touch()
    check_cancelled_run(way, folder, command)
    job = Job(folder / way, way, command)
    job.wait_for_updates()
    # With this limit the warning is due, and SLURM sends it at its next round.
    job.wait_for_requeue(partial(job.set_minutes, 5 + int(job.field("RunTime").split(":")[1])))
    job.set_minutes(240)
    require(job.has_saved_all(), f"{way}: at the time limit it saves step {job.steps()}, requeues")
    job.wait_for_updates()
    urgent = ["--partition=urgent", "--nodes=2", "--exclusive", f"--output={os.devnull}"]
    job.wait_for_requeue(partial(ask, "sbatch", *urgent, "--wrap=true"))
    require(job.has_saved_all(), f"{way}: pre-empted, it saves step {job.steps()}, is requeued")
    job.wait_for_updates()
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        if way == "tasks":
            job.wait_for_requeue(partial(job.signal_a_rank, fault))
        else:  # torchrun starts its ranks again itself
            job.signal_a_rank(fault)
        job.wait_for_updates()
        print(f"held    {way}: it goes on after a rank's {fault.name}", flush=True)
    slow.unlink()
    code, requeues = job.end()
    require(code == "0:0", f"{way}: it finishes at step {job.steps()}, after {requeues} requeues")
    same = weights(job.exp_dir) == weights(folder / "unbroken")
    require(same, f"{way}: the weights are the unbroken run's, bit for bit")


def check_hopeless_runs(way: str, folder: Path) -> None:
    script = folder / "hopeless.py"
    script.write_text(BROKEN)
    for stale in ("stopped", "finished"):
        (exp_dir := folder / f"{way}-stale-{stale}").mkdir()
        (exp_dir / "status.json").write_text(f'{{"status": "{stale}"}}')
        ending = Job(exp_dir, way, [str(script)]).end()
        require(ending == ("1:0", 0), f"{way}: a broken environment fails, over a stale {stale}")
    if way == "tasks":  # the script counts alike for both ways, and torchrun is slow to start
        script.write_text(FAILING)
        ending = Job(folder / "failing", way, [str(script)]).end()
        gives_up = ending == ("1:0", MOST_IDLE - 1)
        require(gives_up, f"{way}: a run that always fails gets {MOST_IDLE} attempts")


def write_recipe(folder: Path) -> list[str]:
    """Return its command, less `exp_dir`."""
    made_up.write_part(folder / "corpus" / "train", np.linspace(1, 2, 40))
    made_up.write_part(folder / "corpus" / "dev", np.linspace(1, 2, 4))
    (folder / "paced.py").write_text(PACED)
    data = [f"data.corpus_dir={folder / 'corpus'}", f"data.prepared_dir={folder / 'prepared'}"]
    return [str(folder / "paced.py"), *SETTINGS.split(), *data]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, required=True, help="a new folder with a short path")
    parser.add_argument("--way", choices=WAYS, help="by default both")
    arguments = parser.parse_args()
    folder = arguments.dir.resolve()
    if folder.exists():
        parser.error(f"{folder} exists. Give --dir a new folder.")
    os.environ.update(ENVIRONMENT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemons are ended
    with ExitStack() as stack:
        slurm_cluster.start(stack, folder / "cluster")
        print(ask("sinfo", "--version"), flush=True)
        command = write_recipe(folder)
        with (folder / "unbroken.txt").open("w") as log:
            unbroken = [*command, "distributed.nproc=4", f"exp_dir={folder / 'unbroken'}"]
            alone = ["srun", "--ntasks=1", sys.executable, *unbroken]
            code = subprocess.call(alone, stdout=log, stderr=log)
        require(code == 0, "the unbroken run finishes, as one task with distributed.nproc=4")
        for way in [arguments.way] if arguments.way else WAYS:
            check_hard_run(way, folder, command)
            check_hopeless_runs(way, folder)


if __name__ == "__main__":
    main()
