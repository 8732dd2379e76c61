"""tools/setup.sh, with a Python that only notes what it is asked to install."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT

PYTHON = """#!/bin/bash
if [[ $2 == venv ]]; then
  mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/asr
else
  echo "$*"
  [[ $* != *misspelt* ]] && mkdir -p .venv/lib/python3/site-packages/torch-2.dist-info
fi
"""


@pytest.fixture
def set_up(tmp_path):
    (tmp_path / "tools").mkdir()
    shutil.copy(ROOT / "tools/setup.sh", tmp_path / "tools")
    (tmp_path / "setup.py").touch()
    for name, text in {"python3": PYTHON, "uname": "#!/bin/sh\necho ${SYSTEM:-Linux}"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(expect=0, **variables):
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | variables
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


def test_another_system_is_refused_before_anything_is_installed(set_up, tmp_path):
    assert "needs Linux, not Darwin" in set_up(expect=2, SYSTEM="Darwin")
    assert not (tmp_path / ".venv").exists()
