"""Ranks that a test starts one by one, as srun or a person would."""

import json
from pathlib import Path

import pytest

from tests.support import ROOT, free_port

TROUBLED = Path(__file__).with_name("troubled_train.py")


class Rank:
    def __init__(self, run, environment, trouble=None, **options):
        if trouble:
            environment = environment | {"TROUBLE": json.dumps(trouble), "PYTHONPATH": ROOT}
            options["script"] = TROUBLED
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            self.process = run.start(**options)
        self._log = run._log

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, expect=0, traceback=False):
        assert self.process.wait(timeout=60) == expect, self.output
        assert traceback or "Traceback" not in self.output, self.output
        return self.output


def places(size):
    """The variables of each rank of one machine."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(size)]


def batch_script(size):
    """The variables of a batch script that has room for `size` tasks."""
    job = {"SLURM_JOB_ID": 41, "SLURM_NTASKS": size, "SLURM_JOB_NODELIST": "127.0.0.[1-2]"}
    return job | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0, "SLURM_GTIDS": 0}


def tasks(nodes, port=True):
    """The variables of each of srun's tasks, given the node of each."""
    step = batch_script(len(nodes)) | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": len(nodes)}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    step |= {"MASTER_PORT": free_port()} if port else {}
    return [
        step
        | {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": nodes[:rank].count(node)}
        | {"SLURM_GTIDS": ",".join(str(n) for n, other in enumerate(nodes) if other == node)}
        for rank, node in enumerate(nodes)
    ]
