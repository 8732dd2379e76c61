"""tools/test.sh and .ci/run, with programs that only print how they are called."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT, write_program

PROGRAMS = ["ruff", "lint-imports", "mypy", "pytest", "python", "sctk", "g++"]
PROGRAMS += ["tools/setup.sh", "tools/test_k2.sh", "tools/test_simulated_gpu.sh"]
PROGRAM = """#!/bin/bash
call="$(basename "$0") $*"
echo "$call" | tee -a calls
[[ -z $FAILING || $call != $FAILING ]]
"""
SOURCES = ["benchmarks/a.py", "examples/b/train.py", "recipes/c/train.py", "tools/d.py"]


def run_ci(folder, failing=""):
    for name in [*PROGRAMS, *SOURCES, ".ci/run", ".venv/bin/activate"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_program(folder / name, PROGRAM if name in PROGRAMS else "")
    for name in ("tools/test.sh", ".ci/run"):
        shutil.copy(ROOT / name, folder / name)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "FAILING": failing}
    return subprocess.run([folder / ".ci/run"], env=environment, capture_output=True, text=True)


def test_all_sources_are_type_checked_and_skips_are_held_to_their_list(tmp_path):
    assert run_ci(tmp_path).returncode == 0
    calls = (tmp_path / "calls").read_text().splitlines()
    checked = {word for call in calls if call.startswith("mypy") for word in call.split()}
    assert checked >= {"asr_core", "setup.py", *SOURCES}
    assert any(call.startswith("pytest -p tests.skips") for call in calls)


@pytest.mark.parametrize(
    "call",
    [
        "ruff format",
        "lint-imports",
        "mypy asr_core",
        "mypy recipes",
        "pytest",
        "test_k2.sh",
        "test_simulated_gpu.sh",
        "python -m tools.manual --check",
    ],
)
def test_any_check_that_fails_is_shown_and_fails_ci(tmp_path, call):
    done = run_ci(tmp_path, failing=f"{call}*")
    assert done.returncode == 1 and call in done.stdout
