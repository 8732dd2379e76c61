"""What the parent of the warm processes does once, so that none of them has to do it."""

import gc
import importlib
import inspect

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
    "transformers.modeling_utils",
    "transformers.processing_utils",
]


def _fill_caches():
    import hydra
    from omegaconf import OmegaConf

    from asr_core.config import RunConfig
    from asr_core.models.compatibility import normalized_syntax
    from asr_core.models.source import read_with_neighbours
    from asr_core.system.resources import CONF
    from tests.quick_hydra import speed_up_hydra
    from tests.shortcuts import take_shortcuts

    speed_up_hydra(setattr)
    take_shortcuts()
    OmegaConf.structured(RunConfig)
    inspect.stack()  # This maps each module to its file.
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        hydra.compose(overrides=["+a.b=[c,1]", "+d=/e/f-1", "+g=1e-3", "+h=null", "+i=true"])
    for path in [*CONF.rglob("*.yaml"), *CONF.parent.glob("recipes/*/*.yaml")]:
        OmegaConf.load(path)
    for script in ("recipes/librispeech/train.py", "tests/faulty_train.py"):
        normalized_syntax(read_with_neighbours(CONF.parent / script))


gc.disable()
try:
    for name in _MODULES:
        importlib.import_module(name)
    _fill_caches()
except ImportError as error:  # multiprocessing would ignore it, and every process would be slow.
    raise RuntimeError("tests/rehearsal.py names a module that cannot be imported.") from error
gc.freeze()  # Otherwise a collection would copy each page that the processes share.
gc.enable()
