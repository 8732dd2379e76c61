"""The description of a model: its architecture, and the audio that it takes.

Each checkpoint stores it, so that the model is built again without its pretrained files. Its keys:

- `config`: transformers' config.json.
- `sampling_rate`, `normalize` and perhaps `variance_floor`: how the samples are prepared.
- `features`: the settings of transformers' feature extractor. Without them the model is shaped like
  wav2vec 2.0, and is given the samples themselves.
- `runs_singly`: True if the probe has found that its utterances cannot share a batch.
- `has_new_head`: True if its CTC head began from blanks, and so has a learning rate of its own.
- `language`: the language of an MMS model's adapter and head.
"""

import json
from typing import Any

from asr_core.errors import Refused
from asr_core.models import hub

_AUTO_MAPPINGS = ("MODEL_FOR_CTC_MAPPING", "MODEL_FOR_TDT_MAPPING", "MODEL_FOR_RNNT_MAPPING")
_MAX_RATE = 192_000


def find_model_class(config: dict[str, Any]) -> Any:
    """Return transformers' class with a CTC or transducer head for `config`, or else None."""
    import transformers

    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        return None
    config_class = transformers.CONFIG_MAPPING[kind]
    mappings = (getattr(transformers, name, {}) for name in _AUTO_MAPPINGS)
    return next((each[config_class] for each in mappings if config_class in each), None)


def describe(name: str) -> dict[str, Any]:
    """Read the description of the transformers model `name`."""
    config = hub.read_config(name)
    _refuse_other_family(config, name)
    model_class = find_model_class(config)
    if model_class is None:
        raise Refused(
            f"{name} must be Whisper, or a model for which the installed transformers has a CTC or "
            "transducer head, such as Parakeet, w2v-BERT, MMS or wav2vec 2.0. It is: "
            f"{config.get('model_type') or 'of no model_type'}. A model's own code is never run."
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
    if not _is_shaped_like_wav2vec2(model_class.config_class, config):
        description["features"] = audio
    floor = config.get(hub.EXPORT_SETTINGS, {}).get("variance_floor")
    if floor:
        description["variance_floor"] = floor
    return description


def read_saved(content: bytes, source: object) -> dict[str, Any]:
    """Return the description whose `content` the checkpoint `source` has stored."""
    description: dict[str, Any] = json.loads(content)
    _refuse_other_family(description["config"], source)
    return description


def has_own_features(description: dict[str, Any]) -> bool:
    """Return True if the model takes what its extractor gives, and False if it takes samples."""
    return "features" in description


def _is_shaped_like_wav2vec2(config_class: Any, config: dict[str, Any]) -> bool:
    """Return whether the model is convolutions, a projection and layers that keep their rate."""
    changes_rate = config.get("add_adapter") or hasattr(config_class, "squeeze_factor")
    return hasattr(config_class, "feat_extract_norm") and not changes_rate


def _refuse_other_family(config: dict[str, Any], source: object) -> None:
    if config.get("model_type") == "whisper":
        raise Refused(f"{source} is a Whisper model. Train it with +exp=whisper.")
    if config.get("model_type") == "zipformer":
        raise Refused(f"{source} is a Zipformer. Train it with +exp=zipformer.")
