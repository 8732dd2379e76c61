"""Low-rank adapters, from `peft`."""

import importlib.util
from typing import Any

from torch import Tensor, nn

from asr_core.errors import Refused
from asr_core.layers.freezing import freeze

ADAPTER = ".lora_"  # in the names of the adapters' tensors
_BASE_LAYER = "base_layer."


def require_peft() -> None:
    """Refuse to go on unless peft is installed."""
    if importlib.util.find_spec("peft") is None:
        raise Refused(
            "model.lora_rank needs peft. Run `pip install '.[lora]'` in a checkout of asr-core, or "
            "`pip install peft`."
        )


def add_adapters(encoder: nn.Module, rank: int, targets: list[str]) -> None:
    """Freeze a model and add adapters to it. The stored names of its weights stay as they were.

    Args:
        encoder: The model, which is changed in place.
        rank: The adapters' rank.
        targets: The last part of the names of the linear layers to adapt.
    """
    require_peft()
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    freeze(encoder)
    peft.inject_adapter_in_model(config, encoder)
    for layer in _adapted_layers(encoder).values():
        layer.register_state_dict_post_hook(_unwrap_names)
        layer.register_load_state_dict_pre_hook(_wrap_names)


def merge_adapters(encoder: nn.Module) -> None:
    """Add any adapters of `encoder` to its weights, which leaves the plain architecture."""
    for name, layer in _adapted_layers(encoder).items():
        layer.merge()
        encoder.set_submodule(name, layer.get_base_layer())


def _adapted_layers(encoder: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in encoder.named_modules() if hasattr(each, "base_layer")}


def _unwrap_names(layer: Any, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, _ in layer.base_layer.named_parameters():
        tensors[prefix + name] = tensors.pop(prefix + _BASE_LAYER + name)


def _wrap_names(layer: Any, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, _ in layer.base_layer.named_parameters():
        if prefix + name in tensors:
            tensors[prefix + _BASE_LAYER + name] = tensors.pop(prefix + name)
