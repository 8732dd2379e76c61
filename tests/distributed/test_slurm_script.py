"""`recipes/slurm.sh`, with stand-ins for SLURM's commands. `tests/slurm` has real ones."""

import os
import re
import signal
import subprocess

import pytest

from asr_core.records.status import write_status
from tests.support import ROOT, wait_until, write_program

SCRIPT = ROOT / "recipes" / "slurm.sh"


class Job:
    """What `srun` does is a line of shell, in which `ends` puts a status in place."""

    def __init__(self, folder):
        self.folder = folder
        self.exp_dir = folder / "my exp"
        self.attempt = 0
        self.exp_dir.mkdir()
        for name, body in {
            "srun": 'ends() { cp "$1"/status.json "my exp"; }; eval "$STEP"',
            "scontrol": '[[ $1 == show ]] && printf "first\\nsecond\\n"; exit 0',
            "scancel": "touch signalled",
        }.items():
            write_program(folder / name, f'#!/bin/bash\necho "{name} $*" >>calls\n{body}\n')

    def start(self, step, **variables):
        for status in ("finished", "stopped", "running", "failed", "refused"):
            (self.folder / status).mkdir(exist_ok=True)
            write_status(self.folder / status, status, f'"status": "finished" {self.attempt}')
        (self.folder / "calls").write_text("")
        job = {"SLURM_JOB_ID": "41", "SLURM_RESTART_COUNT": str(self.attempt), "STEP": step}
        job |= {"SLURM_JOB_NODELIST": "first,second", "SLURM_JOB_NUM_NODES": "2"}
        job |= {"SLURM_CPUS_PER_TASK": "8", "PATH": f"{self.folder}:{os.environ['PATH']}"}
        self.attempt += 1
        command = [SCRIPT, "train.py", "exp_dir=other", f"exp_dir='{self.exp_dir}'"]
        return subprocess.Popen(command, cwd=self.folder, env=os.environ | job | variables)

    def end(self, process):
        code = process.wait(timeout=30)
        self.calls = (self.folder / "calls").read_text()
        return "requeued" if "scontrol requeue 41" in self.calls else code

    def run(self, step, **variables):
        return self.end(self.start(step, **variables))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize(
    ("step", "outcome"),
    [
        ("ends finished", 0),
        ("ends refused; exit 1", 2),
        ("ends stopped; exit 75", "requeued"),
        ("ends failed; exit 1", "requeued"),
        ("ends running; exit 1", "requeued"),
        ("exit 137", "requeued"),
    ],
)
def test_the_status_decides_whether_the_job_is_requeued(job, step, outcome):
    assert job.run(step) == outcome


@pytest.mark.parametrize("stale", ["finished", "stopped", "running"])
def test_an_earlier_jobs_status_does_not_hide_a_broken_environment(job, stale):
    write_status(job.exp_dir, stale, "Of an earlier job.")
    before = (job.exp_dir / "status.json").read_bytes()
    assert job.run("exit 1") == 1 and (job.exp_dir / "status.json").read_bytes() == before


def test_requeues_go_on_while_checkpoints_appear_and_end_when_none_do(job):
    for step in range(5):
        saves = f"mkdir -p 'my exp/checkpoints/step-{step:08d}'; ends stopped"
        assert job.run(saves) == "requeued"
    assert [job.run("ends failed") for _ in range(10)] == ["requeued"] * 9 + [1]
    job.attempt = 0
    job.run("ends failed", SLURM_JOB_ID="42")
    assert "scontrol requeue 42" in job.calls


def test_progress_counts_also_in_attempts_that_slurm_itself_has_requeued(job):
    for step in range(11):
        assert job.run(f"mkdir -p 'my exp/checkpoints/step-{step:08d}'; kill -9 $PPID") == -9
    assert job.run("ends failed") == "requeued"


@pytest.mark.parametrize(("number", "outcome"), [("USR1", "requeued"), ("TERM", 75)])
def test_the_save_is_awaited_after_a_warning_or_a_cancellation(job, number, outcome):
    awaits = "until [[ -e signalled ]]; do sleep 0.02; done"
    process = job.start(f"touch began; {awaits}; sleep 0.2; ends stopped; exit 75")
    wait_until((job.folder / "began").exists)
    process.send_signal(getattr(signal, f"SIG{number}"))
    if number == "TERM":  # which SLURM sends to the ranks itself
        (job.folder / "signalled").touch()
    assert job.end(process) == outcome


def test_it_asks_for_processors_and_memory_and_hands_them_to_the_tasks(job):
    options = " ".join(re.findall(r"^#SBATCH (.*)", SCRIPT.read_text(), re.MULTILINE))
    assert "--cpus-per-task=" in options and "--mem=" in options
    job.run("ends finished")
    assert "srun --cpus-per-task=8 " in job.calls and "torch.distributed.run" not in job.calls


def test_torchrun_takes_the_options_that_it_is_given(job):
    from torch.distributed.run import parse_args

    assert job.run("ends finished", TORCHRUN_RANKS="4", SLURM_NTASKS_PER_NODE="4") == 2
    assert job.run("ends finished", TORCHRUN_RANKS="4", SLURM_NTASKS_PER_NODE="1") == 0
    options = parse_args(job.calls.partition("torch.distributed.run")[2].split())
    assert (options.nnodes, options.nproc_per_node) == ("2", "4")
    assert options.rdzv_endpoint == "first:29041" and options.training_script == "train.py"
