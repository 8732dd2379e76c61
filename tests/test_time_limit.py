import os
import subprocess
import sys

from tests.support import ROOT

STUCK = """
import ctypes

def test_stuck():
    ctypes.PyDLL(None).sleep(600)  # in native code, and holding the interpreter's lock
"""


def test_the_time_limit_ends_a_test_in_native_code(tmp_path, pytestconfig):
    assert 0 < float(pytestconfig.getini("faulthandler_timeout")) < 900
    (tmp_path / "test_stuck.py").write_text(STUCK)
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "--rootdir", tmp_path]
    command += ["-o", "faulthandler_timeout=0.2", tmp_path]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and "in test_stuck" in ended.stderr
