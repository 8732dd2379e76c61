"""Mixed precision, and the loss scale that fp16 needs."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from asr_core.errors import Refused

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**14, 2.0**-6, 2.0**24
_GROWTH_INTERVAL = 1000
_NOMINAL_FRAMES = 1024  # losses are sums; over this they are nearer the means that scales suit


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[precision], enabled=precision != "fp32")


def check_precision(precision: str, device: torch.device) -> None:
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise Refused("precision=bf16 is not supported by this GPU. Use fp16 or fp32.")


class LossScale:
    """Halved at each overflow, doubled after a long run without one. All ranks keep it alike."""

    def __init__(self, precision: str) -> None:
        self.enabled = precision == "fp16"
        self.value = _FIRST_SCALE
        self._good_updates = 0

    @property
    def factor(self) -> float:
        """What the summed loss is multiplied by."""
        return self.value / _NOMINAL_FRAMES if self.enabled else 1.0

    @property
    def can_lower(self) -> bool:
        return self.enabled and self.value > _LEAST_SCALE

    def lower(self) -> None:
        self.value /= 2
        self._good_updates = 0

    def committed(self) -> None:
        self._good_updates += self.enabled
        if self._good_updates >= _GROWTH_INTERVAL:
            self.value, self._good_updates = min(2 * self.value, _MOST_SCALE), 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "good_updates": self._good_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._good_updates = state["value"], state["good_updates"]
