"""A recipe's own state, and the rule that it changes only after an update or a validation."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr_core.checkpoint.custom_state import Stateful, split_extras
from asr_core.errors import Failed, Refused


class _Snapshot(NamedTuple):
    outline: str  # all but the tensors, as JSON
    tensors: dict[str, Tensor]
    versions: dict[str, int]  # torch's count of the writes to each tensor


class ExtraState:
    """The objects of a recipe's `build_state`, guarded against changes at other times.

    Retries, probes and resumes repeat work, so any change that such work made could not be
    reproduced.
    """

    def __init__(self, objects: Mapping[str, Stateful], device: torch.device) -> None:
        if not isinstance(objects, Mapping):
            raise Refused("build_state must return a dict of names, each with its object.")
        for name, each in objects.items():
            is_stateful = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
            if not (is_stateful and isinstance(name, str)):
                raise Refused(f"The state {name!r} needs a name, state_dict and load_state_dict.")
            if isinstance(each, nn.Module):
                each.to(device).requires_grad_(False)
        self.objects = MappingProxyType(dict(objects))
        self._snapshots: dict[str, _Snapshot] = {}

    def allow_change(self) -> None:
        """Accept whatever state the next `check` finds."""
        self._snapshots = {}

    def check(self) -> None:
        """End the run if an object has changed since the last check, unless that was allowed."""
        for name, each in self.objects.items():
            outline, tensors = split_extras({name: each})
            versions = {key: tensor._version for key, tensor in tensors.items()}
            now = _Snapshot(json.dumps(outline), tensors, versions)
            if not _is_unchanged(self._snapshots.setdefault(name, now), now):
                raise Failed(
                    f"The state {name} has changed though no update has been made, which a resume "
                    "could not repeat. Change it right after `trainer.step` or `trainer.validate`, "
                    "and nowhere else. Put a module with running statistics in eval mode."
                )


def _is_unchanged(before: _Snapshot, now: _Snapshot) -> bool:
    """Compare two snapshots. Values are read only where a tensor has been replaced by another."""
    if before.outline != now.outline:
        return False
    for key, new in now.tensors.items():
        old = before.tensors[key]
        if old.data_ptr() == new.data_ptr():
            if before.versions[key] != now.versions[key]:
                return False
        elif old.shape != new.shape or not (old.eq(new) | (old.isnan() & new.isnan())).all():
            return False
    return True
