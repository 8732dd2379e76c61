"""The fixtures that all tests can use. conftest.py loads them."""

import os
import shutil
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from asr_core.storage import files
from tests.inference.beeping import write_melodies
from tests.shortcuts import take_shortcuts
from tests.speech import write_corpus, write_speakers
from tests.support import Run, kill_job

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
take_shortcuts()


@pytest.fixture(autouse=True)
def _end_leftover_processes():
    yield
    for process in Run.started:
        if process.poll() is None:
            kill_job(process)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def speakers(tmp_path_factory):
    return write_speakers(tmp_path_factory.mktemp("speakers"))


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


@pytest.fixture
def own_corpus(corpus, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(corpus, tmp_path / "corpus")


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, corpus):
    """Eight updates with dropout and augmentation, and a checkpoint of each."""
    folder = tmp_path_factory.mktemp("unbroken")
    return Run(folder, corpus, checkpoint__every_steps=1, checkpoint__keep_last=20).train()


@pytest.fixture(scope="session")
def without_dropout(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("without_dropout")
    saves = {"checkpoint__every_steps": 1, "checkpoint__keep_last": 20}
    return Run(folder, corpus, model__dropout=0, **saves).train()


@pytest.fixture(scope="session")
def beeps(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("beeps"), beeps=True)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A model that has learnt the `beeps`. pytest's workers share it, since that takes long."""
    options = {
        "train__max_steps": 220,
        "optim__lr": 1e-2,
        "model__dropout": 0,
        "model__layers": 2,
        "schedule__warmup_steps": 10,
    }
    options |= {"tokenizer__kind": "bpe", "tokenizer__vocab_size": 20, "data__augment": False}
    options |= {"train__validate_every_steps": 10, "checkpoint__every_steps": 10}
    return _shared(tmp_path_factory, "trained", partial(write_corpus, beeps=True), options)


@pytest.fixture(scope="session")
def transducer(tmp_path_factory):
    """A transducer that has learnt `melodies`, and can stream."""
    options = {"+exp": "tiny_transducer", "train__max_steps": 150, "optim__lr": 4e-2}
    options |= {"schedule__warmup_steps": 10, "schedule__decay_steps": 180, "model__dropout": 0}
    options |= {"model__decoder_layers": 0, "model__joiner_dim": 48}
    options |= {"model__context_size": 2, "loss__warmup_steps": 20, "loss__consistency_weight": 0}
    options |= {"model__streaming": True, "features__normalize": "none", "data__augment": False}
    options |= {"model__left_context_ms": "[320,960]", "tokenizer__vocab_size": 20}
    options |= {"train__batch_seconds": 6, "loss__ctc_weight": 0.2, "checkpoint__every_steps": 10}
    return _shared(tmp_path_factory, "transducer", write_melodies, options)


def _shared(tmp_path_factory, name, write, options):
    """Its corpus is shared too, since the process that has trained it may be the first to end."""
    base = tmp_path_factory.getbasetemp()
    of_all_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = Path(os.environ.get("ASR_TEST_MODELS", of_all_workers), name)
    with files.lock_beside(folder):
        if not folder.exists():
            write(folder / "corpus")
        run = Run(folder, folder / "corpus", **options)
        is_trained = run.steps[-1:] == [options["train__max_steps"]]
        return run if is_trained else run.here()


@pytest.fixture(scope="session")
def onnx_registry():
    """Spare the exporter from parsing all its operators again for each graph."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    onnxscript_apis.get_torchlib_ops = cache(onnxscript_apis.get_torchlib_ops)
