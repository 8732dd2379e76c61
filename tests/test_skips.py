"""The plugin in tests/skips.py, on small suites of its own."""

import os
import re
import subprocess
import sys

from tests.skips import ALLOWED
from tests.support import ROOT

LISTED = {
    "trainer/test_cuda.py": "def test_it(): pytest.skip('needs a GPU')",
    "lattices/test_mmi.py": "pytest.skip(\"could not import 'k2'\", allow_module_level=True)",
}
UNLISTED = {
    "test_in_the_body.py": "def test_it(): pytest.skip('flaky')",
    "test_marked.py": "@pytest.mark.skipif(True, reason='slow')\ndef test_it(): pass",
    "test_at_collection.py": "pytest.importorskip('no_such_package')",
    "test_expected_to_fail.py": "@pytest.mark.xfail\ndef test_it(): assert False",
    "test_in_another_file.py": "def test_it(): pytest.skip('needs a GPU')",
}
FOR_WANT_OF_FILES = {
    "test_speech.py": "def test_it(): pytest.skip('needs real speech: set ASR_TEST_DATA')",
    "test_fairseq.py": 'def test_it(): pytest.skip("needs fairseq\'s files")',
    "scoring/test_sclite.py": "def test_it(): pytest.skip('needs sclite')",
}


def run_suite(folder, sources, *options, **variables):
    """Return pytest's exit status, and the files that have failed."""
    (folder / "pytest.ini").touch()
    for name, source in sources.items():
        path = folder / "tests" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"import pytest\n{source}\n")
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "ASR_TEST_DATA": str(folder / "shared/data"),
    }
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", *options]
    done = subprocess.run(
        command, cwd=folder, env=environment | variables, capture_output=True, text=True
    )
    failed = re.findall(r"^(?:FAILED|ERROR) tests/([\w/.]+)", done.stdout, re.MULTILINE)
    return done.returncode, set(failed)


def test_listed_skips_pass(tmp_path):
    assert run_suite(tmp_path, LISTED | FOR_WANT_OF_FILES) == (0, set())


def test_any_other_skip_fails_in_a_worker_and_so_does_one_for_files_that_are_there(tmp_path):
    (tmp_path / "shared/data/an4").mkdir(parents=True)
    (tmp_path / "shared/fairseq").mkdir()
    sources = LISTED | UNLISTED | FOR_WANT_OF_FILES
    result = run_suite(tmp_path, sources, "-p", "xdist.plugin", "-n1", ASR_TESTS_NEED_SCLITE="1")
    assert result == (1, {*UNLISTED, *FOR_WANT_OF_FILES})


def test_no_skips_refuses_the_listed_ones_too(tmp_path):
    options = ["--no-skips", "--continue-on-collection-errors"]
    assert run_suite(tmp_path, LISTED, *options) == (1, set(LISTED))


def test_the_list_names_only_files_that_exist():
    patterns = {pattern for skip in ALLOWED for pattern in skip.tests}
    assert [pattern for pattern in patterns if not any(ROOT.glob(pattern))] == []
