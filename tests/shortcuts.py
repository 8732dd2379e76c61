"""Shortcuts through Python and some libraries, for all processes of the tests but the cold ones."""

import gc
import modulefinder
import os
from functools import cache, partial

import yaml
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

_scan_opcodes = modulefinder.ModuleFinder.scan_opcodes


def take_shortcuts():
    """Install them for the rest of this process."""
    gc.set_threshold(20_000)  # The default collects thirty times as often, and finds little.
    os.fsync = os.fstat  # Only a loss of power could tell the difference. No kill can.
    modulefinder.ModuleFinder.scan_opcodes = lambda self, code: _find_imports(code)
    yaml.safe_load = partial(yaml.load, Loader=yaml.CSafeLoader)
    yaml.safe_dump = partial(yaml.dump, Dumper=yaml.CSafeDumper)
    # torchrun would inspect the whole stack to name each event, which it then does not record.
    dynamic_rendezvous.get_method_name = lambda: "method"


@cache
def _find_imports(code):
    return list(_scan_opcodes(None, code))
