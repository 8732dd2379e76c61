import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

from asr_core.records.curves import PARTS
from tests.support import ENVIRONMENT, RECIPE, ROOT, write_program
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


ENDLESS = """
import os, pathlib, time
pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
time.sleep(600)
"""


def run_shell_script(folder, python, *arguments):
    environment = os.environ | ENVIRONMENT | {"PYTHON": str(python)}
    command = [ROOT / "tools" / "gpu_check.sh", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def warm_gpu_check(folder, *arguments):
    environment = os.environ | ENVIRONMENT | {"TMPDIR": str(folder), "PYTHONPATH": str(ROOT)}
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
    (tmp_path / "train.py").write_text(ENDLESS)
    options = "--device", "cpu", "--parts", "curves", "--recipe", tmp_path
    ended = warm_gpu_check(tmp_path, *options, "--minutes", "0.05")
    assert ended.returncode == 1 and "had not ended after --minutes 0.05" in ended.stdout
    assert not [path for path in tmp_path.glob("*.pid") if psutil.pid_exists(int(path.stem))]


def test_the_shell_script_runs_the_check_with_the_checkout_on_the_path(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python = tmp_path / "python"
    write_program(python, '#!/bin/sh\nprintf "%s\\n" "$PYTHONPATH" "$@"\n')
    lines = run_shell_script(tmp_path, python, "--recipe", "my recipe").stdout.splitlines()
    assert lines == [str(ROOT), str(ROOT / "tools" / "gpu_check.py"), "--recipe", "my recipe"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_does_not_pass(tmp_path):
    ended = warm_gpu_check(tmp_path)
    assert ended.returncode == 2 and "sees no GPU" in ended.stdout


def test_a_python_that_lacks_a_package_is_named(tmp_path, monkeypatch):
    (tmp_path / "hydra.py").write_text("raise ImportError('no Hydra here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ended = run_shell_script(tmp_path, sys.executable)
    assert ended.returncode == 2 and "import asr-core: ImportError: no Hydra" in ended.stderr
