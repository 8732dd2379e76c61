"""icefall's names for a Zipformer's tensors, and the architecture that their shapes give."""

import re
from collections.abc import Mapping
from typing import Any

from asr_core.models.zipformer.config import SIZES, Architecture, StackSize

Shapes = Mapping[str, tuple[int, ...]]

_UNUSED = re.compile(r"attention_decoder\..+|.+\.layers\.\d+\.bypass_scale")
# Each pattern is replaced in turn.
_RENAMED = {
    r"^encoder_embed\.conv\.0": "front_end.first",
    r"^encoder_embed\.conv\.4": "front_end.second",
    r"^encoder_embed\.conv\.7": "front_end.third",
    r"^encoder_embed\.convnext\.depthwise_conv": "front_end.depthwise",
    r"^encoder_embed\.convnext\.pointwise_conv1": "front_end.expand",
    r"^encoder_embed\.convnext\.pointwise_conv2": "front_end.project",
    r"^encoder_embed\.out_norm": "front_end.norm",
    r"^encoder_embed\.out": "front_end.output",
    r"^encoder\.encoders\.(\d+)(\.encoder)?": r"encoder.stacks.\1",
    r"^encoder\.downsample_output": "encoder.downsample",
    r"out_combiner": "bypass",
    r"bypass_mid": "middle_bypass",
    r"(bypass|log)_scale$": "scale",
    r"self_attn_weights": "weights",
    r"self_attn": "attention",
    r"nonlin_attention": "nonlinear_attention",
    r"conv_module": "convolution",
    r"in_proj": "expand",
    r"out_proj": "project",
    r"linear_pos": "positions",
    r"depthwise_conv\.chunkwise_conv_scale": "depthwise.edges",
    r"depthwise_conv\.(causal|chunkwise)_conv": r"depthwise.\1",
    r"depthwise_conv": "depthwise.whole",
    r"^decoder\.conv\.": "decoder.convolution.",
    r"^joiner\.(encoder|decoder)_proj": r"joiner.from_\1",
    r"^joiner\.output_linear": "joiner.output",
    r"^simple_am_proj": "simple_encoder",
    r"^simple_lm_proj": "simple_decoder",
    r"^(?=decoder\.|joiner\.|simple_)": "transducer.",
    r"^ctc_output\.1": "ctc_output",
}
# The channels of a head in all published models.
_QUERY_DIM = 32
_VALUE_DIM = 12
_POSITION_DIM = 4


def our_name(name: str) -> str | None:
    """Return our name for icefall's tensor `name`, or None for one that is not used."""
    if _UNUSED.fullmatch(name):
        return None
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def read_numbers(settings: Mapping[str, Any], key: str) -> list[int]:
    """Return icefall's setting `key`, such as "2,2,3", as a list. It is empty if there is none."""
    return [int(each) for each in str(settings[key]).split(",")] if key in settings else []


def read_architecture(shapes: Shapes, settings: Mapping[str, Any]) -> Architecture:
    """Return the architecture of tensors that have our names.

    Args:
        shapes: The shape of each tensor.
        settings: Those that the file was trained with. They give the few sizes that leave no trace
            in a shape, and a pretrained.pt has none.
    """
    count = _count(shapes, "encoder.stacks")
    dims = [shapes[f"encoder.stacks.{n}.layers.0.norm.bias"][0] for n in range(count)]
    published = [x["encoder_unmasked_dim"] for x in SIZES.values() if x["encoder_dim"] == dims]
    unmasked = read_numbers(settings, "encoder_unmasked_dim") or next(iter(published), dims)
    heads = read_numbers(settings, "num_heads") or [0]
    decoder_dim = 0
    joiner_dim = 0
    if "transducer.joiner.output.weight" in shapes:
        joiner_dim, decoder_dim = shapes["transducer.joiner.from_decoder.weight"]
    return Architecture(
        stacks=[
            _read_stack(shapes, n, heads[n % len(heads)], unmasked[n % len(unmasked)])
            for n in range(count)
        ],
        front_end_channels=[shapes[f"front_end.{x}.bias"][0] for x in ("first", "second", "third")],
        is_causal=any(name.endswith(".edges") for name in shapes),
        has_ctc="ctc_output.bias" in shapes,
        decoder_dim=decoder_dim,
        joiner_dim=joiner_dim,
        context_size=shapes.get("transducer.decoder.convolution.weight", (1,))[-1],
    )


def _read_stack(shapes: Shapes, index: int, heads: int, unmasked_dim: int) -> StackSize:
    """Return the sizes of a stack. With 0 `heads`, their number is inferred."""
    stack = f"encoder.stacks.{index}"
    layer = f"{stack}.layers.0"
    hidden_dim, dim = shapes[f"{layer}.feed_forward2.expand.weight"]
    positions, code_dim = shapes[f"{layer}.weights.positions.weight"]
    queries = (shapes[f"{layer}.weights.expand.bias"][0] - positions) // 2
    values = shapes[f"{layer}.attention1.expand.bias"][0]
    if not heads:
        is_usual = queries * _VALUE_DIM == values * _QUERY_DIM and queries % _QUERY_DIM == 0
        heads = queries // _QUERY_DIM if is_usual else positions // _POSITION_DIM
    if not heads or any(width % heads for width in (queries, values, positions)):
        raise ValueError("the number of its heads does not show, so name one of its epoch-N.pt")
    depthwise = f"{layer}.convolution1.depthwise"
    return StackSize(
        factor=shapes.get(f"{stack}.downsample.bias", (1,))[0],
        layers=_count(shapes, f"{stack}.layers"),
        dim=dim,
        unmasked_dim=unmasked_dim,
        hidden_dim=hidden_dim,
        heads=heads,
        kernel_size=(shapes.get(f"{depthwise}.edges") or shapes[f"{depthwise}.whole.weight"])[-1],
        query_dim=queries // heads,
        value_dim=values // heads,
        position_dim=positions // heads,
        code_dim=code_dim,
    )


def _count(shapes: Shapes, modules: str) -> int:
    """Count the entries of the list of `modules`."""
    prefix = f"{modules}."
    return len({x.removeprefix(prefix).partition(".")[0] for x in shapes if x.startswith(prefix)})
