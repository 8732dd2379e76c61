"""A plugin that lets the library be imported beside torch 1.13, for which PyPI's k2 is built.

That environment has few packages. The tests that run in it call nothing of the others, so mocks
stand in for them, and for the part of torch that the library needs only in order to be imported.
"""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch

_UNUSED = {
    "av",
    "filelock",
    "lhotse",
    "psutil",
    "safetensors",
    "soundfile",
    "tabulate",
    "tqdm",
    "yaml",
}


class _MockFinder:
    """Comes last among the finders, so a package that is installed is imported as usual."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _UNUSED:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[])

    def exec_module(self, module):
        pass


if not hasattr(torch, "OutOfMemoryError"):
    torch.OutOfMemoryError = torch.cuda.OutOfMemoryError
    torch.library.custom_op = MagicMock()
    sys.meta_path.append(_MockFinder())
