"""Removing paths, users and hosts from what an average or an export takes of a checkpoint."""

import json
import os
from collections.abc import Iterator
from typing import Any

import yaml

from asr_core.checkpoint.format import CONFIG, DESCRIPTION, TOKENIZER, Checkpoint
from asr_core.system.resources import RECIPES

_STATE_KEYS = (
    "averaged",
    "best",
    "best_by",
    "dev",
    "ema_updates",
    "loss_scale",
    "memory",
    "meters",
    "model_signature",
    "model_since_step",
    "plan",
    "progress",
    "recipe_code",
    "run",
    "schedule",
)
# The weights cannot be used without these sections.
_NEEDED_SECTIONS = ("model", "features", "text")
# In other sections any string may be a relative path, so only these, which cannot be one, stay.
_PLAIN_KEYS = (
    "precision",
    "tokenizer.kind",
    "train.best_by",
    "train.accelerate",
    "optim.name",
    "optim.target",
    "optim.groups",
    "schedule.name",
    "schedule.target",
    "loss.kind",
    "decode.method",
)
_PLAIN_VALUES = {
    "decode.checkpoint": ("last", "best"),
    "decode.lm": ("train",),
    "decode.lexicon": ("lm",),
}


def public_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the state of `checkpoint` without the entries that may hold a path."""
    state = {key: value for key, value in checkpoint.state.items() if key in _STATE_KEYS}
    state["plan"] = {key: value for key, value in state["plan"].items() if key != "parts"}
    return state | {"given": None, "requests": {"source": None, "resets": []}}


def public_attachments(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the attachments of `checkpoint`, with the paths in them removed."""
    attachments = checkpoint.attachments
    config = yaml.safe_dump(_public_config(checkpoint), sort_keys=False, allow_unicode=True)
    attachments[CONFIG] = config.encode()
    if TOKENIZER in attachments:
        attachments[TOKENIZER] = _public_tokenizer(attachments[TOKENIZER])
    if DESCRIPTION in attachments:
        description = json.loads(attachments[DESCRIPTION])
        description["config"].pop("_name_or_path", None)
        attachments[DESCRIPTION] = json.dumps(description).encode()
    return attachments


def describe_needed_paths(checkpoint: Checkpoint) -> str:
    """Return a sentence on the paths that the model of `checkpoint` is built from, or ""."""
    config = _public_config(checkpoint)
    keys = [
        key
        for key, text in _find_strings(config.get("model"), "model")
        if os.path.isabs(os.path.expanduser(text)) or ("/" in text and os.path.exists(text))
    ]
    if not keys:
        return ""
    return f" Its {CONFIG} still has a path in {', '.join(keys)}, since the model is built from it."


def _public_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the config without paths. A setting that is left out is read as its default."""
    given = checkpoint.config
    config = _without_paths(given)
    config |= {name: dict(given[name]) for name in _NEEDED_SECTIONS if name in given}
    if checkpoint.has(DESCRIPTION) and config.get("model", {}).get("pretrained"):
        config["model"]["pretrained"] = DESCRIPTION  # That file is read in place of any name.
    if given.get("recipe") in {path.name for path in RECIPES.iterdir()}:
        config["recipe"] = given["recipe"]  # A copy would be named after a user's folder.
    config["data"].pop("weights", None)  # It has an entry for each path of data.train.
    if "lm" not in config["decode"]:
        config["decode"].pop("lexicon", None)  # Its value `lm` needs a language model.
    return config


def _without_paths(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    public = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            public[name] = _without_paths(value, f"{key}.")
            continue
        is_known_safe = key in _PLAIN_KEYS or value in _PLAIN_VALUES.get(key, ())
        if is_known_safe or not any(_find_strings(value, key)):
            public[name] = value
    return public


def _find_strings(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Yield each string within a setting, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for each in value:
            yield from _find_strings(each, key)
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from _find_strings(each, f"{key}.{name}")


def _public_tokenizer(content: bytes) -> bytes:
    """Remove the names of the training files, which SentencePiece stores in its model."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(content)
    for name in ("input", "model_prefix", "seed_sentencepieces_file"):
        model.trainer_spec.ClearField(name)
    for name in ("normalizer_spec", "denormalizer_spec"):
        if model.HasField(name):
            getattr(model, name).ClearField("normalization_rule_tsv")
    return bytes(model.SerializeToString())
