"""What the parent of the warm processes does once, so that none of them has to do it."""

import gc
import importlib
import inspect
import os
import sys
import tempfile
from pathlib import Path

_MODULES = [
    "asr_core.corpora",
    "asr_core.evaluation.decode",
    "asr_core.launcher.main",
    "asr_core.losses",
    "asr_core.models.conformer",
    "asr_core.trainer",
    "pytest",  # Each new process imports the main module of the one that asks for it.
    "scipy.signal",
    "tests.warm",
    "torch._dynamo",  # torch's optimizers import it.
    "torch.distributed.run",
]
if not os.environ.get("ASR_SIMULATED_GPUS"):  # No process of those tests trains such a model.
    _MODULES += ["transformers.modeling_utils", "transformers.processing_utils"]


def _fill_caches():
    from omegaconf import OmegaConf

    from asr_core.models.compatibility import normalized_syntax
    from asr_core.models.source import read_with_neighbours
    from asr_core.system.resources import CONF
    from tests.quick_hydra import speed_up_hydra
    from tests.shortcuts import take_shortcuts

    speed_up_hydra(setattr)
    take_shortcuts()
    inspect.stack()  # This maps each module to its file.
    for path in [*CONF.rglob("*.yaml"), *CONF.parent.glob("recipes/*/*.yaml")]:
        OmegaConf.load(path)
    normalized_syntax(read_with_neighbours(CONF.parent / "tests/faulty_train.py"))


def _run_once():
    """Train as most tests do, since Hydra, torch and oneDNN are slower the first time."""
    import torch

    from tests.speech import write_corpus
    from tests.support import Run

    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), write_corpus(Path(folder, "corpus")))
        # Autograd's threads for a GPU, real or simulated, allow no fork.
        if os.environ.get("ASR_SIMULATED_GPUS") or torch.cuda.device_count():
            run.here(model__dim=15, expect=2)
        else:
            run.here()
    del sys.modules["asr_core.cli.__main__"]  # `python -m` would warn of it.


gc.disable()
try:
    for name in _MODULES:
        importlib.import_module(name)
    _fill_caches()
    _run_once()
except ImportError as error:  # multiprocessing would ignore it, and every process would be slow.
    raise RuntimeError("tests/rehearsal.py names a module that cannot be imported.") from error
gc.freeze()  # Otherwise a collection would copy each page that the processes share.
gc.enable()
