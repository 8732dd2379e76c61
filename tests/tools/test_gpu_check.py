import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

from asr_core.records.timing import PARTS
from tests.support import ENVIRONMENT, RECIPE, ROOT
from tests.warm import run_warm

# A warm-up that counts updates for itself, and so begins again after a resume.
PLANTED = """
steps_seen = set()


def compute_loss(cfg, model, batch, sound=compute_loss):
    steps_seen.add(batch.step)
    loss = sound(cfg, model, batch)
    loss.total = loss.total * (1 - 0.1 / len(steps_seen))
    return loss


def prepare_data("""


def gpu_check(folder, *arguments):
    environment = os.environ | ENVIRONMENT | {"PYTHON": sys.executable, "TMPDIR": str(folder)}
    command = [ROOT / "tools" / "gpu_check.sh", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def warm_gpu_check(folder, *arguments):
    environment = os.environ | ENVIRONMENT | {"TMPDIR": str(folder)}
    return run_warm(ROOT / "tools" / "gpu_check.py", *arguments, cwd=folder, env=environment)


@pytest.mark.long
def test_each_part_of_the_plain_path_runs_on_a_cpu_and_a_planted_fault_fails_its_own(tmp_path):
    train = shutil.copytree(RECIPE, tmp_path / "my recipe") / "train.py"
    train.write_text(train.read_text().replace("\ndef prepare_data(", PLANTED))
    options = "--device", "cpu", "--ranks", "1", "--minutes", "6", "--parts"
    options += "tests", "cap", "curves", "kill", "neighbour", "benchmark"
    ended = warm_gpu_check(tmp_path, *options, "--recipe", "my recipe")
    assert ended.returncode == 1 and "1 of 6 FAILED" in ended.stdout, ended.stdout
    report = json.loads((tmp_path / "gpu_check.json").read_text())
    checks = {check["part"]: check for check in report["checks"]}
    assert [part for part, check in checks.items() if not check["held"]] == ["kill"]
    assert checks["kill"]["figures"]["redone_gap"] > 0.01
    (speed,) = checks["benchmark"]["figures"]["results"]
    assert tuple(speed["milliseconds"]) == PARTS and min(speed["milliseconds"].values()) >= 0
    assert "bf16 on 1" in ended.stdout and "optimizer ms" in ended.stdout


def test_what_has_not_ended_in_time_fails_and_is_killed(tmp_path):
    ended = gpu_check(tmp_path, "--device", "cpu", "--parts", "curves", "--minutes", "0.03")
    assert ended.returncode == 1 and "had not ended after --minutes 0.03" in ended.stdout
    commands = (each.info["cmdline"] for each in psutil.process_iter(["cmdline"]))
    assert not [command for command in commands if str(tmp_path) in str(command)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_does_not_pass(tmp_path):
    ended = warm_gpu_check(tmp_path)
    assert ended.returncode == 2 and "sees no GPU" in ended.stdout


def test_a_python_that_lacks_a_package_is_named(tmp_path, monkeypatch):
    (tmp_path / "hydra.py").write_text("raise ImportError('no Hydra here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ended = gpu_check(tmp_path)
    assert ended.returncode == 2 and "import asr-core: ImportError: no Hydra" in ended.stderr
