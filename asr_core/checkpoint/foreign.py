"""Weights in files that other programs have written. None of their code is ever run."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from asr_core.checkpoint.pickles import SETTINGS, holds_code
from asr_core.checkpoint.tensors import listed, model_tensors
from asr_core.errors import Refused
from asr_core.system.oom import is_out_of_memory

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # from DistributedDataParallel and compile


class Report(NamedTuple):
    loaded: list[str]
    skipped: list[str]  # the file's
    fresh: list[str]  # the model's


class _Inert:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _InertMapping:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()  # torch lets items be set on nothing else


def load_foreign(path: Path, model: nn.Module, skip: Collection[str] = ()) -> Report:
    """Load the tensors that fit by name and shape, but for those in `skip`."""
    saved, targets = _read(path), model_tensors(model)
    loaded = [n for n, t in targets.items() if n in saved and saved[n].shape == t.shape]
    loaded = [name for name in loaded if name not in skip]
    if not loaded:
        raise Refused(
            f"Not one tensor of {path} fits the model. The file has {listed(saved, 3)}, and the "
            f"model has {listed(targets, 3)}. Rename the tensors, or change the model's settings."
        )
    for name in loaded:
        if not saved[name].isfinite().all():
            raise Refused(f"{name} in {path} is not finite. Take another file.")
        targets[name].copy_(saved[name])
    return Report(loaded, *([x for x in side if x not in loaded] for side in (saved, targets)))


def _read(path: Path) -> dict[str, Tensor]:
    try:
        contents = load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
    except Exception as error:  # a damaged pickle raises all kinds
        if isinstance(error, Refused) or is_out_of_memory(error):
            raise
        cause = type(error).__name__ + f": {error}" * isinstance(error, safetensors.SafetensorError)
        raise Refused(
            f"{path} cannot be read as weights alone ({cause}). Restore it, or write it with "
            "torch.save(model.state_dict(), path)."
        ) from error
    if isinstance(contents, dict) and isinstance(contents.get("model"), dict):
        contents = contents["model"]
    items = contents.items() if isinstance(contents, dict) else ()
    if not (tensors := {_WRAPPERS.sub("", str(k)): v for k, v in items if isinstance(v, Tensor)}):
        raise Refused(f'{path} has no tensors. It must be a state dict, or hold one under "model".')
    return tensors


def _unpickle(path: Path) -> Any:
    stand_ins: dict[str, Any] = {}
    while True:
        allowed: Any = [(kind, name) for name, kind in stand_ins.items()]
        try:
            with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            if not (match := re.search(r"GLOBAL (\S+)", str(error))) or match[1] in stand_ins:
                raise
            if not SETTINGS.fullmatch(match[1]):
                raise holds_code(path, match[1]) from error
            stand_ins[match[1]] = _InertMapping if match[1].lower().endswith("dict") else _Inert
