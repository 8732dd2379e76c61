"""Mixed precision, and the loss scale that fp16 needs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from asr_core.distributed.group import Group
from asr_core.errors import Refused

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**14, 2.0**-6, 2.0**24
_GROWTH_INTERVAL = 1000
_NOMINAL_FRAMES = 1024  # losses are sums; over this they are nearer the means that scales suit


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[precision], enabled=precision != "fp32")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """In half precision torch may choose cuDNN's attention, which builds a plan for each shape.

    That takes far longer than the attention itself, and speech never repeats a shape. The switch
    is the process's, so it holds for any model, and for recomputation in the backward pass.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def for_training(setting: str, so_far: str | None, group: Group) -> str:
    """What `precision=setting` means for a run that has been trained in `so_far`, if at all."""
    native = _all_have_bf16(group)
    precision = setting
    if setting == "auto":
        precision = so_far or ("bf16" if native else "fp32")
    if precision == "bf16" and group.device.type == "cuda" and not native:
        whose = "" if setting == "bf16" else ", which the run has had so far,"
        raise Refused(
            f"precision=bf16{whose} needs GPUs with hardware for it: Ampere or later. "
            "Set precision=fp16 or precision=fp32."
        )
    return precision


def for_decoding(setting: str, trained_in: str, group: Group) -> str:
    """A model that has never met bf16 is not decoded in it unasked."""
    return for_training(setting, None if trained_in == "bf16" else "fp32", group)


def _all_have_bf16(group: Group) -> bool:
    is_gpu = group.device.type == "cuda"
    return all(group.gather(is_gpu and torch.cuda.is_bf16_supported(including_emulation=False)))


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
