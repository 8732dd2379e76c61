"""The settings in a fairseq checkpoint, as transformers' architecture and as our keys."""

import ast
import re
from contextlib import suppress
from typing import Any, NamedTuple

from asr_core.checkpoint.pickles import StandIn

_ARCHITECTURES = ("wav2vec2", "hubert", "wavlm")
_FINE_TUNED = ("wav2vec_ctc", "hubert_ctc")
_TRAINING_SECTIONS = ("criterion", "optimizer", "lr_scheduler", "optimization")
_INTERPOLATION = re.compile(r"\$\{([\w.]+)\}")
_CONVOLUTIONS = "[(512, 10, 5)] + [(512, 3, 2)] * 4 + [(512, 2, 2)] * 2"
_MAX_CONVOLUTIONS = 100
# Each of these has layers that transformers lacks, unless it has this value.
_REQUIRED_VALUES = {
    "layer_type": "transformer",
    "quantize_input": False,
    "target_glu": False,
    "quantizer_depth": 1,
    "pos_conv_depth": 1,
}
_ACTIVATIONS = {"gelu": "gelu", "gelu_accurate": "gelu_new", "relu": "relu"}
# transformers' name, then fairseq's name and default.
_SIZES = {
    "hidden_size": ("encoder_embed_dim", 768),
    "num_hidden_layers": ("encoder_layers", 12),
    "num_attention_heads": ("encoder_attention_heads", 12),
    "intermediate_size": ("encoder_ffn_embed_dim", 3072),
    "num_conv_pos_embeddings": ("conv_pos", 128),
    "num_conv_pos_embedding_groups": ("conv_pos_groups", 16),
    "do_stable_layer_norm": ("layer_norm_first", False),
    "conv_bias": ("conv_bias", False),
}
_OUR_KEYS = {
    "optim.betas": "adam_betas",
    "optim.eps": "adam_eps",
    "optim.weight_decay": "weight_decay",
    "schedule.name": "lr_scheduler",
    "schedule.warmup_steps": "warmup_updates",
    "train.max_steps": "max_update",
    "train.clip_norm": "clip_norm",
    "model.dropout": "dropout",
    "model.layer_drop": "encoder_layerdrop",
    "model.feature_grad_scale": "feature_grad_mult",
    "loss.mask_probability": "mask_prob",
    "loss.mask_span": "mask_length",
    "loss.negatives": "num_negatives",
    "loss.temperature": "logit_temp",
}


class Unsupported(Exception):
    """A model that we cannot build. The message completes the words "it is ..."."""


class Settings(NamedTuple):
    """The sections of the settings in a checkpoint of fairseq's, as plain dicts."""

    name: str  # fairseq's for the architecture
    model: dict[str, Any]
    task: dict[str, Any]
    training: dict[str, Any]

    @classmethod
    def of(cls, saved: Any) -> "Settings":
        """Read `saved`: a flat `args` or a `cfg` with sections, in any of their pickled forms."""
        root = plain(saved)
        if not isinstance(root, dict):
            raise Unsupported("without the settings of its model")
        if not isinstance(root.get("model"), dict):
            is_wavlm = root.get("relative_position_embedding")  # whose files name no architecture
            return cls(root.get("arch") or ("wavlm" if is_wavlm else "unnamed"), root, root, root)

        def section(name: str) -> dict[str, Any]:
            return {key: _interpolate(x, root) for key, x in (root.get(name) or {}).items()}

        training = {key: x for name in _TRAINING_SECTIONS for key, x in section(name).items()}
        model = section("model")
        schedule = section("lr_scheduler").get("_name")
        name = model.get("_name") or model.get("arch") or "unnamed"
        return cls(name, model, section("task"), training | {"lr_scheduler": schedule})

    @property
    def is_fine_tuned(self) -> bool:
        """True if the model has a CTC head."""
        return self.name in _FINE_TUNED

    def description(self) -> dict[str, Any]:
        """Return the description for `pretrained.json`.

        A fine-tuned model's own sizes are unused defaults, so those of its encoder are taken.
        """
        encoder = Settings.of(self.model.get("w2v_args")) if self.is_fine_tuned else self
        return {
            "config": _architecture(encoder.name, encoder.model),
            "sampling_rate": self.task.get("sample_rate") or 16_000,
            "normalize": bool(self.task.get("normalize")),
            "variance_floor": 1e-5,
        }

    def as_our_keys(self) -> dict[str, Any]:
        """Return the settings that we have keys for. An odd one is skipped."""
        given = {key: _literal(x) for key, x in (self.model | self.training).items()}
        found = {our_key: given[key] for our_key, key in _OUR_KEYS.items() if key in given}
        lists = {
            "lr": ["optim.lr"],
            "loss_weights": ["loss.diversity_weight", "loss.feature_weight"],
            "latent_temp": ["loss.gumbel_start", "loss.gumbel_floor", "loss.gumbel_decay"],
        }
        for key, our_keys in lists.items():
            if isinstance(given.get(key), list):
                found |= zip(our_keys, given[key], strict=False)
        with suppress(KeyError, TypeError, ValueError):
            found["schedule.decay_steps"] = int(given["total_num_update"] - given["warmup_updates"])
        with suppress(KeyError, TypeError):
            found["data.crop_seconds"] = self.task["max_sample_size"] / self.task["sample_rate"]
        return found


def plain(value: Any) -> Any:
    """Return `value` with dicts, lists and scalars in place of namespaces and OmegaConf's nodes."""
    if isinstance(value, StandIn):
        state = value.state
        if not isinstance(state, dict):
            return value.arguments[0] if len(value.arguments) == 1 else None  # an enum's value
        return plain(state.get("_content", state.get("_val", state)))
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def _interpolate(value: Any, root: dict[str, Any]) -> Any:
    match = _INTERPOLATION.fullmatch(value) if isinstance(value, str) else None
    if not match:
        return value
    found: Any = root
    for key in match[1].split("."):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _literal(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("(", "[")):
        with suppress(ValueError, SyntaxError):
            return plain(ast.literal_eval(value))
    return value


def _architecture(name: str, model: dict[str, Any]) -> dict[str, Any]:
    if name not in _ARCHITECTURES:
        raise Unsupported(f"a model of the architecture {name}")
    given = {key: x for key, x in model.items() if x is not None}
    unsupported = [key for key, usual in _REQUIRED_VALUES.items() if given.get(key, usual) != usual]
    activation = given.get("activation_fn", "gelu")
    if activation not in _ACTIVATIONS:
        unsupported.append("activation_fn")
    if unsupported:
        raise Unsupported(f"a {name} with {unsupported[0]}={given[unsupported[0]]}")
    channels, kernels, strides = _parse_convolutions(
        given.get("conv_feature_layers", _CONVOLUTIONS)
    )
    config: dict[str, Any] = {"model_type": name, "hidden_act": _ACTIVATIONS[activation]}
    config |= {name: given.get(key, default) for name, (key, default) in _SIZES.items()}
    norm = "layer" if given.get("extractor_mode") == "layer_norm" else "group"
    more = {"conv_dim": channels, "conv_kernel": kernels, "conv_stride": strides}
    if name == "wav2vec2":
        final = given.get("final_dim") or config["hidden_size"]
        more |= {"proj_codevector_dim": final, "codevector_dim": given.get("latent_dim") or final}
        more["num_codevector_groups"] = given.get("latent_groups", 2)
        more["num_codevectors_per_group"] = given.get("latent_vars", 320)
    elif name == "wavlm":
        more["num_buckets"] = given.get("num_buckets", 320)
        more["max_bucket_distance"] = given.get("max_distance", 1280)
    return config | more | {"feat_extract_norm": norm}


def _parse_convolutions(expression: str) -> list[list[int]]:
    """Return the channels, kernels and strides in `expression`, which fairseq would evaluate.

    Lists, + and * are all that it needs, so no code is run.
    """

    def value(node: ast.expr) -> Any:
        match node:
            case ast.BinOp(left, ast.Add(), right):
                return value(left) + value(right)
            case ast.BinOp(left, ast.Mult(), right):
                count, layers = sorted(map(value, (left, right)), key=lambda x: type(x) is list)
                if count * len(layers) <= _MAX_CONVOLUTIONS:
                    return count * layers
        return ast.literal_eval(node)

    with suppress(ValueError, TypeError, SyntaxError):
        layers = value(ast.parse(expression.strip(), mode="eval").body)
        columns = [[int(x) for x in column] for column in zip(*layers, strict=True)]
        if len(columns) == 3:
            return columns
    raise Unsupported(f"a model with conv_feature_layers={str(expression)[:100]}")
