"""Loads the fixtures in the processes that run tests.

xdist's controller runs none, and its workers would have to wait while it imports torch.
"""

import gc
import os

import pytest

pytest.register_assert_rewrite("tests.support")
# These have short files, and go last so that the workers end at about the same time.
_QUICK_FOLDERS = ("corpora", "decoding", "layers", "lm", "losses", "scoring", "storage", "text")


def pytest_sessionstart(session):
    plugins = session.config.pluginmanager
    if not plugins.has_plugin("dsession"):
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads would spin on a busy core.
        # Unlike real runs, the tests repeat their shapes, so oneDNN's kernels are worth keeping.
        os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "4096"
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Threads only slow a small model's loading.
        gc.disable()  # Imports make little garbage, and looking for it takes a fifth of their time.
        plugins.import_plugin("tests.common_fixtures")


def pytest_collection_modifyitems(items):
    # tools/test.sh gives its arguments to both runs, and other tests have no use for a GPU.
    if os.environ.get("ASR_SIMULATED_GPUS"):
        on_gpu = ("tests/simulated_gpu/", "tests/trainer/test_cuda.py")
        items[:] = [item for item in items if item.nodeid.startswith(on_gpu)]
    else:
        items.sort(key=lambda item: item.path.parent.name in _QUICK_FOLDERS)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_logfinish():
    # Each start of a run collects garbage. That would otherwise search all of the libraries that
    # earlier tests have imported, which takes a sixth of a short run.
    gc.collect()
    gc.freeze()
