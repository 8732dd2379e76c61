"""The tests here are collected only by `tools/test_simulated_gpu.sh`."""

import os

import pytest

collect_ignore_glob = [] if os.environ.get("ASR_SIMULATED_GPUS") else ["test_*.py"]


@pytest.fixture
def counted(monkeypatch):
    """Patch a method, and return a list that gets the `Counts` of each of its calls."""
    from tests.simulated_gpu.state import counting

    def patch(owner, name):
        method = getattr(owner, name)
        calls = []

        def counted_method(*args, **kwargs):
            with counting() as counts:
                calls.append(counts)
                return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted_method)
        return calls

    return patch
