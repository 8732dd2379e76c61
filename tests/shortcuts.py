"""Shortcuts through Python and some libraries, for all processes of the tests but the cold ones."""

import gc
import hashlib
import modulefinder
import os
import resource
from functools import cache, partial, wraps
from pathlib import Path

import torch
import yaml
from lhotse.augmentation import Speed
from lhotse.features.kaldi.layers import Wav2LogFilterBank
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

_scan_opcodes = modulefinder.ModuleFinder.scan_opcodes
_find_module = modulefinder._find_module
_compute_fbank = Wav2LogFilterBank.forward
_change_speed = Speed.__call__
_MAX_REMEMBERED = 1000
_MAX_REMEMBERED_SAMPLES = 56_000
_remembered = {}


def take_shortcuts():
    """Install them for the rest of this process."""
    gc.set_threshold(20_000)  # The default collects thirty times as often, and finds little.
    os.fsync = os.fstat  # Only a loss of power could tell the difference. No kill can.
    modulefinder.ModuleFinder.scan_opcodes = lambda self, code: _find_imports(code)
    modulefinder._find_module = _find_module_if_there
    Wav2LogFilterBank.forward = _compute_fbank_once
    Speed.__call__ = _change_speed_once
    torch.nn.init.kaiming_uniform_ = _skip_on_meta(torch.nn.init.kaiming_uniform_)
    torch.nn.init.uniform_ = _skip_on_meta(torch.nn.init.uniform_)
    yaml.safe_load = partial(yaml.load, Loader=yaml.CSafeLoader)
    yaml.safe_dump = partial(yaml.dump, Dumper=yaml.CSafeDumper)
    # torchrun would inspect the whole stack to name each event, which it then does not record.
    dynamic_rendezvous.get_method_name = lambda: "method"


@cache
def _find_imports(code):
    return list(_scan_opcodes(None, code))


def _find_module_if_there(name, folders):
    """Python's own first empties the import system's caches, for each module that it asks for."""
    stems = (path.name.partition(".")[0] for each in folders for path in Path(each).iterdir())
    if name not in stems:
        raise ImportError(name)
    return _find_module(name, folders)


def _skip_on_meta(fill):
    """torch draws for a tensor without data in Python, more slowly than for a small real one."""
    return wraps(fill)(lambda tensor, *a, **k: tensor if tensor.is_meta else fill(tensor, *a, **k))


def _compute_fbank_once(fbank, x):
    if x.is_cuda or fbank.dither or x.requires_grad or torch.is_autocast_enabled("cpu"):
        return _compute_fbank(fbank, x)
    settings = repr(fbank.wav2win), fbank.num_filters, fbank.low_freq, fbank.high_freq
    return remember(settings, x.numpy(), partial(_compute_fbank, fbank, x)).clone()


def _change_speed_once(speed, samples, rate):
    settings = speed.factor, rate, torch.backends.mkldnn.enabled
    return remember(settings, samples, partial(_change_speed, speed, samples, rate)).copy()


def remember(settings, samples, compute):
    """Most runs read the same few clips. Under a memory cap, they are computed each time."""
    is_capped = resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
    if is_capped or samples.size > _MAX_REMEMBERED_SAMPLES:
        return compute()
    key = settings, samples.shape, samples.dtype, hashlib.sha256(samples.tobytes()).digest()
    if key not in _remembered:
        if len(_remembered) == _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = compute()
    return _remembered[key]
