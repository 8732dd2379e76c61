"""Loading weights from other programs' files, without ever running code in them."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from safetensors.torch import load_file
from torch import Tensor, nn

from asr_core.checkpoint import pickles
from asr_core.checkpoint.tensors import format_names, model_tensors
from asr_core.errors import Refused
from asr_core.system.oom import is_out_of_memory

# DistributedDataParallel and torch.compile put these before each name.
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")


class LoadReport(NamedTuple):
    """The names of the tensors, by what loading has done with them."""

    loaded: list[str]
    skipped: list[str]  # in the file, and not used
    fresh: list[str]  # in the model, and left as initialised


def load_foreign(path: Path, model: nn.Module, skip: Collection[str] = ()) -> LoadReport:
    """Load the tensors at `path` that fit `model` by name and shape, except those in `skip`."""
    saved = _find_tensors(path)
    targets = model_tensors(model)
    loaded = [
        name
        for name, target in targets.items()
        if name in saved and saved[name].shape == target.shape and name not in skip
    ]
    if not loaded:
        raise Refused(
            f"Not one tensor of {path} fits the model. The file has {format_names(saved, 3)}, and "
            f"the model has {format_names(targets, 3)}. Rename the tensors, or change the model's "
            "settings. icefall's Zipformer goes into model.pretrained, with +exp=zipformer."
        )
    for name in loaded:
        tensor = saved[name]
        if isinstance(tensor, pickles.LazyTensor):
            tensor = tensor.read()
        if not tensor.isfinite().all():
            raise Refused(f"{name} in {path} is not finite. Take another file.")
        targets[name].copy_(tensor)
    skipped = [name for name in saved if name not in loaded]
    fresh = [name for name in targets if name not in loaded]
    return LoadReport(loaded, skipped, fresh)


def without_wrappers(name: str) -> str:
    """Return the `name` that a tensor has in the bare model."""
    return _WRAPPER_PREFIX.sub("", name)


def _find_tensors(path: Path) -> dict[str, Tensor | pickles.LazyTensor]:
    contents = _as_dict(_open(path)) or {}
    nested = _as_dict(contents.get("model"))
    state_dict = contents if nested is None else nested
    tensors = {
        without_wrappers(str(name)): value
        for name, value in state_dict.items()
        if isinstance(value, Tensor | pickles.LazyTensor)
    }
    if not tensors:
        raise Refused(f'{path} has no tensors. It must be a state dict, or hold one under "model".')
    return tensors


def _open(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return pickles.parse(path, verify=False)
    except Exception as error:
        if isinstance(error, Refused) or is_out_of_memory(error):
            raise
        cause = type(error).__name__
        if isinstance(error, safetensors.SafetensorError):
            cause += f": {error}"
        raise Refused(
            f"{path} cannot be read as weights alone ({cause}). Restore it, or write it with "
            "torch.save(model.state_dict(), path)."
        ) from error


def _as_dict(value: Any) -> dict[Any, Any] | None:
    """Return the items of a dict or of a subclass, such as icefall's AttributeDict; else None."""
    if isinstance(value, pickles.StandIn):
        return value.entries or None
    return value if isinstance(value, dict) else None
