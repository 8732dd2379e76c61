"""Mixed precision, and the loss scale that fp16 needs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from asr_core.distributed.group import Group
from asr_core.errors import Refused

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE = 2.0**14
_MIN_SCALE = 2.0**-6
_MAX_SCALE = 2.0**24
_GROWTH_INTERVAL = 1000
# Losses are sums. Divided by this they are nearer to the means that the usual scales suit.
_NOMINAL_FRAMES = 1024


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Return torch's autocast context for `precision` on `device`. It is off for "fp32"."""
    return torch.autocast(device.type, _DTYPES[precision], enabled=precision != "fp32")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep torch from choosing cuDNN's attention, as it may in half precision, during the block.

    cuDNN builds a plan for each shape, which takes far longer than the attention itself, and speech
    never repeats a shape. The switch is the process's, so it holds for any model, and for
    recomputation in the backward pass.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def tf32_products() -> Iterator[None]:
    """Let a GPU round the inputs of float32 matrix products to TF32 during the block."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with ExitStack() as stack:
        if before != "tf32":
            # torch has an older and a newer switch, and refuses to read them while they disagree.
            stack.callback(setattr, matmul, "fp32_precision", before)
            stack.callback(setattr, matmul, "allow_tf32", False)
            matmul.allow_tf32 = True
        yield


def for_training(setting: str, previous: str | None, group: Group) -> str:
    """Resolve the `precision` setting for training. This is a collective.

    Args:
        setting: "auto", "fp32", "bf16" or "fp16".
        previous: The precision that the run has had so far, or None for a new run.
        group: The ranks. bf16 on GPUs needs hardware for it on all of them.
    """
    native = _all_have_bf16(group)
    precision = setting
    if setting == "auto":
        precision = previous or ("bf16" if native else "fp32")
    if precision == "bf16" and group.device.type == "cuda" and not native:
        whose = "" if setting == "bf16" else ", which the run has had so far,"
        raise Refused(
            f"precision=bf16{whose} needs GPUs with hardware for it: Ampere or later. "
            "Set precision=fp16 or precision=fp32."
        )
    return precision


def for_decoding(setting: str, trained_in: str, group: Group) -> str:
    """Resolve the precision `setting` for decoding on the ranks of `group`. This is a collective.

    "auto" chooses bf16 only for a model that was `trained_in` it.
    """
    return for_training(setting, None if trained_in == "bf16" else "fp32", group)


def _all_have_bf16(group: Group) -> bool:
    is_gpu = group.device.type == "cuda"
    return all(group.gather(is_gpu and torch.cuda.is_bf16_supported(including_emulation=False)))


class LossScale:
    """The dynamic loss scale of fp16, which is the same on all ranks.

    It is halved at each overflow, and doubled after 1,000 updates without one.
    """

    def __init__(self, precision: str) -> None:
        self.enabled = precision == "fp16"
        self.value = _FIRST_SCALE
        self._good_updates = 0

    @property
    def factor(self) -> float:
        """The factor on the summed loss."""
        return self.value / _NOMINAL_FRAMES if self.enabled else 1.0

    @property
    def can_lower(self) -> bool:
        """True if an overflow can still be answered with a lower scale."""
        return self.enabled and self.value > _MIN_SCALE

    def lower(self) -> None:
        """Halve the scale after an overflow."""
        self.value /= 2
        self._good_updates = 0

    def record_update(self) -> None:
        """Count an update without an overflow, and double the scale when that is due."""
        if self.enabled:
            self._good_updates += 1
        if self._good_updates >= _GROWTH_INTERVAL:
            self.value = min(2 * self.value, _MAX_SCALE)
            self._good_updates = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the scale and its counter."""
        return {"value": self.value, "good_updates": self._good_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state_dict` has returned."""
        self.value = state["value"]
        self._good_updates = state["good_updates"]
