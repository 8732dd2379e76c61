"""Imported last by the parent of the warm processes, to fill the caches that each would fill."""

import gc
import inspect

import hydra

from asr_core.system.resources import CONF

inspect.stack()  # maps each module to its file
with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
    hydra.compose(overrides=["+a.b=[c,1]", "+d=/e/f-1", "+g=1e-3", "+h=null", "+i=true"])
gc.freeze()  # or a collection would copy each page that the processes share
