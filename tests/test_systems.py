import runpy
import sys

import pytest

from tests.support import ROOT, Run, asr


def test_another_system_than_linux_is_refused_in_one_sentence(tmp_path, corpus, monkeypatch):
    import setuptools  # noqa: F401 (it must see the real system)

    import asr_core.launcher.main  # noqa: F401

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr("os.sched_getaffinity")
    for output in (asr("doctor", expect=2), Run(tmp_path, corpus).here(expect=2).output):
        assert "needs Linux, not darwin" in output and output.count("\n") == 1
    with pytest.raises(SystemExit, match="needs Linux, not darwin"):
        runpy.run_path(str(ROOT / "setup.py"))
