"""A recipe's own state, and the rule that it changes only when an update commits."""

import json
from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor, nn

from asr_core.checkpoint.custom_state import Stateful, split_extras
from asr_core.errors import Failed, Refused

_Look = tuple[str, dict[str, tuple[Tensor, int]]]  # the outline; each tensor with its version


class ExtraState:
    """Retries, probes and resumes repeat work, so what that work changed would be by chance."""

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
        self._seen: dict[str, _Look] = {}

    def may_change(self) -> None:
        """Until the next `check`."""
        self._seen = {}

    def check(self) -> None:
        for name, each in self.objects.items():
            outline, tensors = split_extras({name: each})
            look = json.dumps(outline), {key: (x, x._version) for key, x in tensors.items()}
            if not _is_same(self._seen.setdefault(name, look), look):
                raise Failed(
                    f"The state {name} has changed though no update has been made, which a resume "
                    "could not repeat. Change it right after `trainer.step`, and nowhere else. "
                    "Put a module with running statistics in eval mode."
                )


def _is_same(before: _Look, now: _Look) -> bool:
    """torch counts the writes to a tensor, so values are compared only where there is a new one."""

    def is_same(old: Tensor, old_version: int, new: Tensor, version: int) -> bool:
        if old.data_ptr() == new.data_ptr():
            return old_version == version
        return old.shape == new.shape and bool((old.eq(new) | (old.isnan() & new.isnan())).all())

    return before[0] == now[0] and all(is_same(*before[1][k], *now[1][k]) for k in now[1])
