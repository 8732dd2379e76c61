"""The description of a model: its architecture, and the audio that it takes."""

import json
from typing import Any

from asr_core.errors import Refused
from asr_core.models import hub

# For each `model_type`, how the names of its classes in transformers begin.
CLASS_PREFIXES = {"wav2vec2": "Wav2Vec2", "hubert": "Hubert", "wavlm": "WavLM"}
_MAX_RATE = 192_000


def describe(name: str) -> dict[str, Any]:
    """Read the description of the transformers model `name`, as a checkpoint then stores it."""
    config = hub.read_config(name)
    _refuse_whisper(config, name)
    if config.get("model_type") not in CLASS_PREFIXES or config.get("add_adapter"):
        kind = "one with an adapter" if config.get("add_adapter") else config.get("model_type")
        raise Refused(
            f"{name} must be a wav2vec 2.0, XLSR, HuBERT or WavLM model, such as "
            f"facebook/wav2vec2-base. It is: {kind or 'of no model_type'}."
        )
    audio = hub.read_audio_settings(name)
    # A key that the file leaves out has the default of transformers' feature extractor.
    rate = audio.get("sampling_rate", 16_000)
    normalize = audio.get("do_normalize", True)
    if rate not in range(1, _MAX_RATE + 1) or normalize not in (True, False):
        raise Refused(
            f"{name} has sampling_rate={rate!r} and do_normalize={normalize!r} in "
            "its preprocessor's file. They must be a rate in Hz, and true or false without quotes."
        )
    description = {"config": config, "sampling_rate": int(rate), "normalize": bool(normalize)}
    floor = config.get(hub.EXPORT_SETTINGS, {}).get("variance_floor")
    if floor:
        description["variance_floor"] = floor
    return description


def read_saved(content: bytes, source: object) -> dict[str, Any]:
    """Return the description whose `content` the checkpoint `source` has stored."""
    description: dict[str, Any] = json.loads(content)
    _refuse_whisper(description["config"], source)
    return description


def _refuse_whisper(config: dict[str, Any], source: object) -> None:
    if config.get("model_type") == "whisper":
        raise Refused(f"{source} is a Whisper model. Train it with +exp=whisper.")
