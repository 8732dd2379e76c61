"""tools/setup.sh, with a Python that only notes what it is asked to install."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT, write_program

PYTHON = """#!/bin/bash
if [[ $1 == -c ]]; then
  [[ $2 != *optimizations* || -f $0.optimised ]] && cat "$0.version"
elif [[ $2 == venv ]]; then
  echo "Chosen: $0"
  mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/asr
else
  echo "$*"
  [[ $* != *misspelt* ]] && mkdir -p .venv/lib/python3/site-packages/torch-2.dist-info
fi
"""


def write_python(folder, version, is_optimised=False):
    folder.mkdir(exist_ok=True)
    write_program(folder / "python3", PYTHON)
    (folder / "python3.version").write_text(version)
    if is_optimised:
        (folder / "python3.optimised").touch()


@pytest.fixture
def set_up(tmp_path):
    (tmp_path / "tools").mkdir()
    shutil.copy(ROOT / "tools/setup.sh", tmp_path / "tools")
    (tmp_path / "setup.py").touch()
    write_program(tmp_path / "uname", "#!/bin/sh\necho ${SYSTEM:-Linux}")
    write_python(tmp_path, "3.11")

    def run(expect=0, **variables):
        environment = {"PATH": f"{tmp_path}:{tmp_path}/later:{os.environ['PATH']}"} | variables
        script = tmp_path / "tools/setup.sh"
        done = subprocess.run([script], env=environment, capture_output=True, text=True)
        assert done.returncode == expect, done.stderr
        return done.stdout + done.stderr

    return run


def test_another_build_of_torch_is_installed_and_kept(set_up, tmp_path):
    set_up(expect=1, TORCH_INDEX_URL="file:///misspelt")
    assert "--index-url file:///cu126\n" in set_up(TORCH_INDEX_URL="file:///cu126")
    assert set_up() == set_up(TORCH_INDEX_URL="file:///cu126") == ""
    (tmp_path / "setup.py").write_text("a later version")
    assert set_up().count("--index-url file:///cu126\n") == 1


def test_a_build_that_pip_would_not_replace_is_refused(set_up):
    assert "--index-url" not in set_up()
    assert "Delete .venv" in set_up(expect=2, TORCH_INDEX_URL="file:///cu126")


@pytest.mark.parametrize(
    ("first", "later", "variables", "chosen"),
    [
        (("3.11", False), ("3.11", True), {}, "later/python3"),
        (("3.11", True), ("3.11", True), {}, "python3"),
        (("3.11", False), ("3.11", False), {}, "python3"),
        (("3.11", False), ("3.10", True), {}, "python3"),
        (("3.11", False), ("3.11", True), {"PYTHON": "python3"}, "python3"),
    ],
)
def test_an_optimised_python_of_the_same_version_is_preferred_unless_one_is_named(
    set_up, tmp_path, first, later, variables, chosen
):
    write_python(tmp_path, *first)
    write_python(tmp_path / "later", *later)
    assert f"Chosen: {tmp_path / chosen}\n" in set_up(**variables)


def test_another_system_is_refused_before_anything_is_installed(set_up, tmp_path):
    assert "needs Linux, not Darwin" in set_up(expect=2, SYSTEM="Darwin")
    assert not (tmp_path / ".venv").exists()
