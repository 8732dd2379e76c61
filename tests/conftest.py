"""Loads the fixtures in the processes that run tests.

xdist's controller runs none, and its workers would have to wait while it imports torch.
"""

import gc

import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_sessionstart(session):
    plugins = session.config.pluginmanager
    if not plugins.has_plugin("dsession"):
        gc.disable()  # Imports make little garbage, and looking for it takes a fifth of their time.
        plugins.import_plugin("tests.common_fixtures")


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_logfinish():
    # Each start of a run collects garbage. That would otherwise search all of the libraries that
    # earlier tests have imported, which takes a sixth of a short run.
    gc.collect()
    gc.freeze()
