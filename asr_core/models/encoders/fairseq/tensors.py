"""The tensors of a fairseq checkpoint, under our names."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from asr_core.checkpoint.pickles import LazyTensor

StoredTensor = LazyTensor | Tensor
_ENCODER = "w2v_encoder.w2v_model."  # in a fine-tuned model
_LAYER = r"(encoder\.layers\.\d+)\."
# The first that matches the start of a name counts.
_NAMES = {
    r"w2v_encoder\.proj\.": "ctc_output.",
    r"quantizer\.vars": "quantizer.codevectors",
    r"(quantizer|project_q)\.": r"\1.",
    r"final_proj\.": "project_hid.",
    r"mask_emb": "wav2vec2.masked_spec_embed",
    r"(feature_extractor\.conv_layers\.\d+)\.0\.": r"wav2vec2.\1.conv.",
    r"(feature_extractor\.conv_layers\.\d+)\.2\.(1\.)?": r"wav2vec2.\1.layer_norm.",
    r"layer_norm\.": "wav2vec2.feature_projection.layer_norm.",
    r"post_extract_proj\.": "wav2vec2.feature_projection.projection.",
    r"encoder\.pos_conv\.0\.": "wav2vec2.encoder.pos_conv_embed.conv.",
    _LAYER + r"self_attn\.": r"wav2vec2.\1.attention.",
    _LAYER + r"self_attn_layer_norm\.": r"wav2vec2.\1.layer_norm.",
    _LAYER + r"fc1\.": r"wav2vec2.\1.feed_forward.intermediate_dense.",
    _LAYER + r"fc2\.": r"wav2vec2.\1.feed_forward.output_dense.",
    r"encoder\.": "wav2vec2.encoder.",
}
_NAME_PARTS = {
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
    "relative_attention_bias": "rel_attn_embed",
    "grep_linear": "gru_rel_pos_linear",
    "grep_a": "gru_rel_pos_const",
}
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def from_fairseq_name(fairseq_name: str) -> str:
    """Return our name for the tensor `fairseq_name`. One that we have no place for is unchanged."""
    name = ".".join(_NAME_PARTS.get(x, x) for x in fairseq_name.removeprefix(_ENCODER).split("."))
    for pattern, replacement in _NAMES.items():
        if match := re.match(pattern, name):
            return match.expand(replacement) + name[match.end() :]
    return name


def convert_adam_state(
    saved: dict[str, Any], weights: dict[str, LazyTensor]
) -> dict[str, StoredTensor]:
    """Return fairseq's optimizer state under our keys, "<parameter>/<entry>".

    Args:
        saved: The optimizer's state dict.
        weights: The model's tensors under our names, but in fairseq's order.

    Raises:
        ValueError: It is not Adam's state for exactly these parameters.
    """
    converted: dict[str, StoredTensor] = {}
    states: list[dict[str, Any]] = []
    for group in saved["param_groups"]:
        for index in group["params"]:
            state = saved["state"].get(index)
            # Apex's fused Adam counts steps in the group.
            states.append({"step": group.get("step"), **state} if state else {})
    if len(states) == 1 and states[0]:
        states = _unflatten(states[0], [each.shape for each in weights.values()])
    if len(states) != len(weights):
        raise ValueError(f"it is of {len(states)} tensors, and the model has {len(weights)}")
    for name, state in zip(weights, states, strict=True):
        if not state:  # it has never had a gradient
            continue
        if not {*_MOMENTS[:2]} <= state.keys() <= {"step", *_MOMENTS}:
            raise ValueError(f"it has {', '.join(state)}, and so is not plain Adam's")
        step = state["step"].read() if isinstance(state["step"], LazyTensor) else state["step"]
        converted[f"{name}/step"] = torch.tensor(float(step))
        converted |= {f"{name}/{entry}": state[entry] for entry in _MOMENTS if entry in state}
    return converted


def _unflatten(state: dict[str, Any], shapes: list[tuple[int, ...]]) -> list[dict[str, Any]]:
    """Split the state of fairseq's fp16 optimizer, which sees all parameters as one vector."""
    flat = {key: x for key, x in state.items() if key != "step" and isinstance(x, LazyTensor)}
    start = 0
    states = []
    for shape in shapes:
        states.append(state | {key: x.part(start, shape) for key, x in flat.items()})
        start += math.prod(shape)
    for tensor in flat.values():
        if tensor.shape != (start,):
            raise ValueError(f"it has {math.prod(tensor.shape)} values, and the model has {start}")
    return states
