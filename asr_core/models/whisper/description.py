"""The description of a Whisper model, which each checkpoint stores so that it needs no hub."""

import json
from typing import Any

from asr_core.checkpoint.format import DESCRIPTION
from asr_core.checkpoint.other_folders import is_ours
from asr_core.errors import Refused
from asr_core.models import hub
from asr_core.models.saved import being_built_for, saved_file

# Older models have these in config.json, where transformers no longer accepts them.
_GENERATION_KEYS = ("begin_suppress_tokens", "forced_decoder_ids", "max_length", "suppress_tokens")
_FIRST_MULTILINGUAL_SIZE = 51_865


def describe(name: str) -> dict[str, Any]:
    """Return the `config` and the `generation` settings of the Whisper model `name`.

    A checkpoint that the model is being built for wins over the name.
    """
    hub.require_transformers()
    origin = being_built_for()
    if origin:
        description = json.loads(saved_file(DESCRIPTION) or "{}")
        _require_whisper(description.get("config", {}), str(origin))
        return description
    if is_ours(name):
        raise Refused(
            f"model.pretrained={name} is a run or a checkpoint. Start from it with "
            "checkpoint.finetune_from_model, or name the folder that `asr export` makes of it."
        )
    config = hub.read_config(name)
    _require_whisper(config, name)
    generation = {key: config.pop(key) for key in _GENERATION_KEYS if key in config}
    generation |= hub.read_json(name, "generation_config.json") or {}
    generation.pop("forced_decoder_ids", None)
    is_large_enough = config.get("vocab_size", _FIRST_MULTILINGUAL_SIZE) >= _FIRST_MULTILINGUAL_SIZE
    generation.setdefault("is_multilingual", is_large_enough)
    return {"config": config, "generation": generation}


def build_config(description: dict[str, Any]) -> Any:
    """Return transformers' config for `description`."""
    import transformers

    try:
        return transformers.WhisperConfig(**description["config"])
    except Exception as error:  # transformers' checks raise all kinds
        cause = hub.one_line(error)
        raise Refused(f"This Whisper model's config.json gives no model: {cause}") from error


def _require_whisper(config: dict[str, Any], source: str) -> None:
    kind = config.get("model_type")
    if kind != "whisper":
        raise Refused(
            f"+exp=whisper needs a Whisper model, such as openai/whisper-tiny, and {source} is "
            f"{kind or 'of another kind'}. For another model take +exp=wav2vec2, parakeet, "
            "w2v_bert or mms."
        )
