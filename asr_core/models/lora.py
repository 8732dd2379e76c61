"""Low-rank adapters, from `peft`."""

import importlib.util
from typing import Any

from torch import Tensor, nn

from asr_core.errors import Refused
from asr_core.layers.freezing import freeze

_ATTENTION = ["q_proj", "k_proj", "v_proj", "out_proj"]
_FEED_FORWARD = ["intermediate_dense", "output_dense"]
_WRAPPED = "base_layer."


def require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise Refused(
            "model.lora_rank needs peft. Run `pip install '.[lora]'` in a checkout of asr-core, or "
            "`pip install peft`."
        )


def add_adapters(encoder: Any, rank: int) -> None:
    """Freeze `encoder`, and adapt its linear layers. Their stored names stay as they were."""
    require_peft()
    import peft

    # WavLM's attention reads its projections' weights without calling them, past any adapter.
    targets = _FEED_FORWARD + ([] if encoder.config.model_type == "wavlm" else _ATTENTION)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    freeze(encoder)
    peft.inject_adapter_in_model(config, encoder)
    for layer in _adapted(encoder).values():
        layer.register_state_dict_post_hook(_unwrap_names)
        layer.register_load_state_dict_pre_hook(_wrap_names)


def merge_adapters(encoder: nn.Module) -> None:
    """Add them to the weights, which leaves the plain architecture."""
    for name, layer in _adapted(encoder).items():
        layer.merge()
        encoder.set_submodule(name, layer.get_base_layer())


def _adapted(encoder: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in encoder.named_modules() if hasattr(each, "base_layer")}


def _unwrap_names(layer: Any, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, _ in layer.base_layer.named_parameters():
        tensors[prefix + name] = tensors.pop(prefix + _WRAPPED + name)


def _wrap_names(layer: Any, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, _ in layer.base_layer.named_parameters():
        if prefix + name in tensors:
            tensors[prefix + _WRAPPED + name] = tensors.pop(prefix + name)
